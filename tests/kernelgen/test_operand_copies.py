"""Operands reach the tensor cores by wide asynchronous copies, whatever their layout."""

import re

import pytest

import kernelgen as kg
from kernelgen import library
from kernelgen.compiler import source_of
from kernelgen.compute.tracing import trace
from kernelgen.derive.space import derive_schedule, derive_space
from tests.fuzz import running
from tests.fuzz.products import convolution, gpu_of

NCHW, NHWC, HWIO = "nchw fcrs nfhw", "nhwc frsc nhwf", "nhwc rscf nhwf"


def _source(operator, **config):
    return source_of(derive_schedule(operator, gpu_of(80), config).state, "kernel")


def _checked(tensors, **config):
    """For each kernel, the PTX instructions that read global memory, and the emulator's counts."""
    operator = trace(tensors)
    source, inputs = _source(operator, **config), running.random_inputs(operator)
    found, counts = running.run_cuda(source, operator, inputs, 80)
    running.require_agreement(operator, inputs, found)
    kernels = running.ptx_of(source, 80).decode().split(".entry")[1:]
    reads = [set(re.findall(r"ld\.global\S*|cp\.async\.c[ag]", each)) for each in kernels]
    return reads, [each.totals for each in counts]


def _both_transposed():
    a, b = kg.placeholder((128, 64), "int8", name="a"), kg.placeholder((128, 64), "uint8", name="b")
    k = kg.reduce_axis(128)
    return [a, b, kg.compute((64, 64), lambda i, j: kg.sum(kg.cast(a[k, i], "int32") * kg.cast(b[k, j], "int32"), k))]


@pytest.mark.parametrize(
    ("tensors", "config"),
    [
        (library.matmul(32, 128, 128, "int8"), {"WARP_COLUMNS": 64}),
        (_both_transposed(), {}),
        (convolution("n1 g2 c8 h9 w7 f64 r3 s3", NHWC, "float16", stride=2, pad=2, dilation=2), {}),
    ],
)
def test_copies_of_16_bytes_from_the_tensors_themselves(tensors, config):
    (reads,), (counts,) = _checked(tensors, **config)
    assert reads == {"cp.async.cg"} and not counts.get("bank_conflicts")


def test_an_image_with_its_channels_first_is_repacked_by_wide_loads():
    (*repacking, product), counts = _checked(library.conv2d(1, 16, 4, 14, 32, 3, 3, 1, 1, "float16"))
    assert repacking == [{"ld.global.nc.v4.u32"}] * 2 and product == {"cp.async.cg"}
    assert not any(each.get("bank_conflicts") or each.get("local_requests") for each in counts)


def test_channels_are_padded_with_zeros():
    reads, _ = _checked(convolution("n2 g1 c3 h7 w5 f16 r3 s3", HWIO, "int8", stride=2))
    assert reads[-1] == {"cp.async.ca", "cp.async.cg"}


def test_gathered_rows_are_copied_whole_and_no_index_is_read_past_the_end():
    a, b = kg.placeholder((20, 40), "float16", name="a"), kg.placeholder((50, 24), "float16", name="b")
    places, k = kg.placeholder((40,), "int32", name="places"), kg.reduce_axis(40)

    def element(i, j):
        row = kg.minimum(kg.maximum(places[k], 0), 49)
        return kg.sum(kg.cast(a[i, k], "float32") * kg.cast(b[row, j], "float32"), k)

    (reads,), _ = _checked([a, b, places, kg.compute((20, 24), element)])
    assert reads == {"cp.async.cg", "ld.global.nc.u32"}


def test_repacking_is_a_choice_only_where_it_widens_copies():
    def choices(tensors):
        return derive_space(trace(tensors), gpu_of(80)).parameters.get("REPACK")

    assert choices(library.matmul(64, 64, 64, "int8")) is None
    assert choices(library.matmul(512, 512, 97, "float16")) == (True, False)
    assert choices(library.matmul(2, 511, 96, "float16")) == (False, True)  # each element is copied once


@pytest.mark.parametrize(("height", "width"), [(224, 224), (30, 36)])
def test_a_block_computes_one_tile_of_an_image_of_any_width(height, width):
    source = _source(trace(convolution(f"n4 g1 c64 h{height} w{width} f100 r1 s1", NCHW, "float16", pad=0)))
    assert source.launches[0].shared_bytes <= 128 * (128 + 8) * 4  # one tile of results
    assert not re.search(r"for \(int k_m_o\b|pack0_lanes", source.text)

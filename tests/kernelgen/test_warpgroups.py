"""sm_90's schedules: where they are derived, what each of their steps does, and what they refuse."""

import dataclasses
import re

import ml_dtypes
import numpy as np
import pytest

import kernelgen as kg
from kernelgen import library
from kernelgen.compiler import source_of
from kernelgen.compute.tracing import trace
from kernelgen.derive.space import derive_schedule, derive_space
from kernelgen.errors import ScheduleError
from kernelgen.expr.dtypes import QUARTERS
from kernelgen.machine import Cpu
from kernelgen.schedule.steps import as_text, parse, replay
from tests.fuzz import running
from tests.fuzz.cases import Case
from tests.fuzz.products import gpu_of

H100 = gpu_of(90)
SMALL = dataclasses.replace(H100, multiprocessors=2)
PRODUCT = trace(library.matmul(256, 72, 136, "float16"))
EVERYTHING = {"WARPGROUPS": 2, "ALTERNATE": True, "COLUMNS": 32, "DEPTH": 32, "STAGES": 3, "CLUSTER": "rows"}


def text_of(operator, gpu=H100, **config):
    return source_of(derive_schedule(operator, gpu, config).state, "kernel").text


@pytest.mark.parametrize(
    ("tensors", "instruction"),
    [
        (library.matmul(4096, 4096, 4096, "bfloat16"), "m64n256k16.f32.bf16.bf16"),
        (library.matmul(3, 4096, 4096, "int8"), "k32.s32.s8.s8"),
        (library.matmul(1001, 1008, 1008, "float8_e5m2"), "k32.f32.e5m2.e5m2"),
        (library.conv2d(8, 64, 14, 14, 64, 3, 3, 2, 1, "float16"), "k16.f32.f16.f16"),
    ],
)
def test_where_rows_are_aligned_each_value_of_each_parameter_has_wgmma_and_tma(tensors, instruction):
    operator = trace(tensors)
    assert instruction in text_of(operator)
    for name, values in derive_space(operator, H100).parameters.items():
        actions = {step.action for step in derive_schedule(operator, H100, {name: values[-1]}).steps}
        assert {"ring", "tensor_copy", "tensorize_warpgroups", "store_tiles"} <= actions


@pytest.mark.parametrize(
    ("shape", "gpu"),
    [((64, 64, 68), H100), ((64, 68, 64), H100), ((64, 64, 64), dataclasses.replace(H100, is_portable=True))],
)
def test_elsewhere_it_is_mma(shape, gpu):
    text = text_of(trace(library.matmul(*shape, "float16")), gpu)
    assert "mma.sync" in text and "wgmma" not in text


def test_float32_runs_as_tf32_only_where_that_is_allowed():
    operator = trace(library.matmul(64, 64, 64))
    assert "mma" not in text_of(operator)
    assert "k8.f32.tf32.tf32" in text_of(dataclasses.replace(operator, allows_tf32=True))


def edited(pattern, replacement=""):
    text = as_text(derive_schedule(PRODUCT, SMALL, EVERYTHING).steps)
    assert re.search(pattern, text, re.MULTILINE)
    return parse(re.sub(pattern, replacement, text, flags=re.MULTILINE))


@pytest.mark.parametrize("dropped", ["cluster|alternate|store_tiles", "tensorize_warpgroups|alternate"])
def test_a_schedule_computes_the_same_without_these_steps(dropped):
    Case(PRODUCT, SMALL, edited(rf"^({dropped})\(.*")).check()


def test_a_cluster_loads_a_common_tile_once():
    inputs, read = running.random_inputs(PRODUCT), []
    for side in ("rows", "none"):
        source = source_of(derive_schedule(PRODUCT, SMALL, EVERYTHING | {"CLUSTER": side}).state, "kernel")
        found, (counts,) = running.run_cuda(source, PRODUCT, inputs, 90)
        running.require_agreement(PRODUCT, inputs, found)
        read.append(counts.totals["bulk_load_bytes"])
        assert counts.totals.get("bank_conflicts", 0) == 0
    assert read[0] < 0.9 * read[1]


@pytest.mark.parametrize(
    ("pattern", "replacement", "cause"),
    [
        (r"^ring.*", "", "computed at a loop that has a ring"),
        (r"^(ring|tensor_copy).*", "", "need a `ring` in their kernel"),
        (r"^(ring.*), 3", r"\1, 17", "from 1 to 16 slots"),
        (r"^(swizzle|tensor_copy).*", "", "must be swizzled"),
        (r'^bind.*"blockIdx.y"\)', "", "must be bound to blocks first"),
        (r'^(store_tiles\("C", ).*', r'\1"m.i.i.o")', "cannot store tiles"),
        (r'^(alternate\("C", ).*', r'\1"m.i.i.o")', "must be a plain serial loop"),
        (r"^layout_reduction.*", "", "cannot be a tensor copy|has no loop"),
    ],
)
def test_an_illegal_schedule_is_refused_with_the_reason(pattern, replacement, cause):
    with pytest.raises(ScheduleError, match=cause):
        source_of(replay(PRODUCT, SMALL, edited(pattern, replacement)), "kernel")


def test_no_other_gpu_has_the_steps():
    with pytest.raises(ScheduleError, match="only CUDA on sm_90 has this step"):
        replay(PRODUCT, gpu_of(120), edited("^$"))


@pytest.mark.parametrize("machine", [Cpu(32), gpu_of(80)], ids=["c", "cuda"])
def test_casts_of_8_bit_floats_round_to_the_nearest_and_saturate(machine):
    """From each of their numbers, and to them from each of those, the points halfway between, and their neighbours."""
    inputs, tensors, expected = {}, [], {}
    for dtype in QUARTERS:
        codes = np.arange(256, dtype=np.uint8).view(kind := getattr(ml_dtypes, dtype))
        numbers = np.sort((wide := codes.astype(np.float32))[np.isfinite(wide)])
        ties = (numbers[1:] + numbers[:-1]) / 2
        points = np.concatenate([wide, ties, *(np.nextafter(ties, end) for end in (-np.inf, np.inf)), [1e9, -np.inf]])
        inputs |= {f"a{dtype}": codes, f"b{dtype}": (points := points.astype(np.float32))}
        expected |= {f"c{dtype}": wide, f"d{dtype}": np.clip(points, numbers[0], numbers[-1]).astype(kind)}
        for given, result, to in (("a", "c", "float32"), ("b", "d", dtype)):
            x = kg.placeholder(inputs[given + dtype].shape, inputs[given + dtype].dtype, name=given + dtype)
            tensors += [x, kg.compute(x.shape, lambda i, x=x, to=to: kg.cast(x[i], to), name=result + dtype)]
    operator = trace(tensors)
    source = source_of(derive_schedule(operator, machine, {}).state, "kernel")
    found = (
        running.run_cuda(source, operator, inputs, 80)[0]
        if source.launches
        else running.run_c(source, operator, inputs)
    )
    for name, values in expected.items():
        np.testing.assert_array_equal(found[name].astype(np.float32), values.astype(np.float32), name)
    running.require_agreement(operator, inputs, found)

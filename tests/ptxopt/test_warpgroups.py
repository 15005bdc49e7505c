"""wgmma and tensor copies, against NumPy. `benchmarks.ptx.hopper_products` runs more of other people's kernels."""

import itertools
import random

import numpy as np
import pytest

from farm.workers.arrays import as_bytes, dtype_of
from ptxopt.tensor_maps import DATA_TYPES, Tiling
from tests import corpus
from tests.support.ptx import Mapped, launcher

DTYPES = {"f16": "float16", "bf16": "bfloat16", "tf32": "float32", "e4m3": "float8_e4m3fn", "e5m2": "float8_e5m2"}
DTYPES |= {"s8": "int8", "u8": "uint8", "f32": "float32", "s32": "int32"}
TYPES = ["f32.f16.f16", "f16.f16.f16", "f32.bf16.bf16", "f32.tf32.tf32", "f32.e4m3.e5m2", "f16.e5m2.e4m3", "s32.s8.u8"]
SHARED_BYTES = 32 << 10


def kernel(parameters, body):
    """Thread 0 copies the array `image` to shared memory, at %s, and all wait for that. %q holds for thread 0."""
    return f""".version 8.7 .target sm_90a .address_size 64 .extern .shared .align 1024 .b8 tile[];
    .entry k(.param .u64 image, {parameters}) {{
        .reg .b64 %image, %p<4>; .reg .b32 %t, %s, %a<4>, %d<128>; .reg .pred %q, %done; .shared .b64 barrier;
        mov.u32 %t, %tid.x; mov.u32 %s, tile; setp.eq.u32 %q, %t, 0; ld.param.u64 %image, [image];
        @%q mbarrier.init.shared.b64 [barrier], 1; bar.sync 0; {expect(SHARED_BYTES)}
        @%q cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%s], [%image], {SHARED_BYTES}, [barrier];
        {wait(0)} {body} }}"""


def expect(nbytes):
    return f"@%q mbarrier.arrive.expect_tx.shared.b64 _, [barrier], {nbytes};"


def wait(parity):
    return f"{{ again: mbarrier.try_wait.parity.shared.b64 %done, [barrier], {parity}; @!%done bra again; }}"


def swizzled(offsets, span):
    """CuTe's Swizzle<B, 4, 3>."""
    return offsets ^ (offsets & (span // 16 - 1) << 7) >> 3


def place(image, start, matrix, span, is_transposed):
    """In one of the ISA's canonical layouts, with gaps. Returns the descriptor, without the address of `image`."""
    (rows, depth), size = np.indices(matrix.shape), matrix.itemsize
    if is_transposed:  # blocks of 8 steps by `span` bytes
        along_rows, along_depth = 16 * span, 8 * span
        offsets = rows * size // span * along_rows + depth // 8 * along_depth + depth % 8 * span + rows * size % span
        leading, stride = (along_depth, along_rows) if span == 16 else (along_rows, along_depth)
    else:  # blocks of 8 rows by `span` bytes
        leading, stride = 128, max(8 * span, 384)
        offsets = rows // 8 * stride + rows % 8 * span + depth * size // span * leading + depth * size % span
    image.view(matrix.dtype)[swizzled(start + offsets, span) // size] = matrix
    return {16: 0, 128: 1, 64: 2, 32: 3}[span] << 62 | stride // 16 << 32 | leading // 16 << 16 | start // 16


@pytest.mark.parametrize(("seed", "types"), list(enumerate([*TYPES, *TYPES[:3] * 2])))
def test_a_product_in_any_layout(seed, types):
    rng, generator, (d, *kinds) = random.Random(seed), np.random.default_rng(seed), types.split(".")
    size, total = dtype_of(DTYPES[kinds[0]]).itemsize, dtype_of(DTYPES[d])
    n, k, in_registers = 16 * rng.randint(1, 8) if d == "s32" else 8 * rng.randint(1, 20), 32 // size, seed % 3 == 1
    a, b = (
        generator.integers(0 if kind == "u8" else -3, 4, (rows, k)).astype(dtype_of(DTYPES[kind]))
        for rows, kind in zip((64, n), kinds, strict=True)
    )
    turns, scales = (
        [size == 2 and rng.random() < 0.6 for _ in "ab"],
        [1 if d == "s32" else rng.choice((1, -1)) for _ in "ab"],
    )
    image, spans = np.zeros(SHARED_BYTES, np.uint8), [16 << (seed + at) % 4 for at in (0, 1)]
    descriptors = [place(image, *each) for each in zip((0, 8192), (a, b), spans, turns, strict=True)]

    def fragments(matrix, wide):
        """Each thread's elements: `wide` neighbours, then those 8 rows down, then the next columns."""
        by_warp = matrix.reshape(4, 2, 8, -1, 4, wide)
        return np.ascontiguousarray(by_warp.transpose(0, 2, 4, 3, 1, 5)).reshape(128, -1)

    c = generator.integers(-9, 9, (64, n))
    sums, count = fragments(c.astype(total), 2), n * total.itemsize // 8
    options = [] if d == "s32" else [*scales, *turns[in_registers:] * (size == 2)]
    operands = [
        f"{{{', '.join(f'%d{at}' for at in range(count))}}}",
        "{%a0, %a1, %a2, %a3}" if in_registers else "%p2",
        "%p3",
    ]
    body = f"""ld.param.u64 %p0, [left]; mad.wide.u32 %p0, %t, 16, %p0; ld.global.v4.b32 {{%a0, %a1, %a2, %a3}}, [%p0];
        ld.param.u64 %p1, [sums]; mad.wide.u32 %p1, %t, {4 * count}, %p1;
        {" ".join(f"ld.global.b32 %d{at}, [%p1+{4 * at}];" for at in range(count))}
        shr.u32 %s, %s, 4; cvt.u64.u32 %p0, %s;
        add.u64 %p2, %p0, {descriptors[0]}U; add.u64 %p3, %p0, {descriptors[1]}U;
        wgmma.fence.sync.aligned;
        wgmma.mma_async.sync.aligned.m64n{n}k{k}.{types}
            {", ".join([*operands, "1", *(f"{each:d}" for each in options)])};
        wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;
        {" ".join(f"st.global.b32 [%p1+{4 * at}], %d{at};" for at in range(count))}"""
    ptx = kernel(".param .u64 left, .param .u64 sums", body)
    launcher(ptx, "k", image, fragments(a, 4 // size), sums)(1, 128, shared=SHARED_BYTES)
    np.testing.assert_array_equal(sums, fragments(c + np.prod(scales) * a.astype(float) @ b.astype(float).T, 2))
    corpus.assemble(ptx, "sm_90a")


@pytest.mark.parametrize("seed", range(15))
def test_a_tensor_copy_of_any_box(seed):
    rng, generator, rank, way = (
        random.Random(seed),
        np.random.default_rng(seed),
        seed % 5 + 1,
        ("load", "store", "add")[seed % 3],
    )
    dtype = dtype_of(rng.choice(["int32", "float16", "float32", "bfloat16", *["uint8", "float64"] * (way != "add")]))
    swizzle, unit, is_load = rng.randrange(4), 16 // dtype.itemsize, way == "load"
    box = [unit * (1 << swizzle if swizzle else rng.randint(1, 3)), *(rng.randint(1, 4) for _ in range(rank - 1))]
    steps, sizes = [1, *(rng.randint(1, 2) for _ in box[1:])], [rng.randint(side // 2 + 1, side + 3) for side in box]
    corner = [unit * rng.randint(-is_load, 0), *(rng.randint(-is_load, 1) for _ in box[1:])]
    whole = generator.integers(1, 50, [*sizes[:0:-1], 16 * unit]).astype(dtype)
    image, has_nans = (
        generator.integers(1, 50, SHARED_BYTES // dtype.itemsize).astype(dtype),
        "float" in dtype.name and seed % 2,
    )
    tiling = Tiling(
        0, DATA_TYPES[dtype.name], sizes, whole.strides[-2::-1] if rank > 1 else (), box, steps, swizzle, has_nans
    )
    assert not any(tiling.objections())

    expected_whole, expected_image = whole.astype(float), image.astype(float)
    ranges = [range(start, start + side, step) for start, side, step in zip(corner, box, steps, strict=True)]
    for number, index in enumerate(itertools.product(*ranges[::-1])):
        at = swizzled(number * dtype.itemsize, 16 << swizzle) // dtype.itemsize
        is_inside = all(0 <= each < size for each, size in zip(index, sizes[::-1], strict=True))
        if is_load:
            expected_image[at] = expected_whole[index] if is_inside else np.nan if has_nans else 0
        elif is_inside:
            expected_whole[index] = expected_image[at] + expected_whole[index] * (way == "add")

    tensor, name = f"[%p0, {{{', '.join(map(str, corner))}}}]", f"async.bulk.tensor.{rank}d"
    copies = {
        "load": f"""{expect((number + 1) * dtype.itemsize)}
            cp.{name}.shared::cluster.global.mbarrier::complete_tx::bytes [%s], {tensor}, [barrier]; {wait(1)}
            cp.async.bulk.global.shared::cta.bulk_group [%image], [%s], {SHARED_BYTES};""",
        "store": f"cp.{name}.global.shared::cta.bulk_group {tensor}, [%s];",
        "add": f"cp.reduce.{name}.global.shared::cta.add.bulk_group {tensor}, [%s];",
    }
    body = f"mov.b64 %p0, map; cvta.param.u64 %p0, %p0; {copies[way]}"
    body += "cp.async.bulk.commit_group; cp.async.bulk.wait_group 0;"
    ptx = kernel(".param .align 64 .b8 map[128]", body)
    launcher(ptx, "k", as_bytes(image), Mapped(whole, tiling))(1, 1, shared=SHARED_BYTES)
    np.testing.assert_array_equal(image.astype(float), expected_image)
    np.testing.assert_array_equal(whole.astype(float), expected_whole)
    corpus.assemble(ptx, "sm_90a")


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("style", "dtypes", "options"),
    [
        ("device descriptors, persistent", ("float16", "float16"), {"is_specialised": True}),
        ("host descriptors", ("float8_e4m3fn", "float32"), {"is_turned": False, "capability": 120}),
    ],
)
def test_tritons_matmuls(style, dtypes, options):
    pytest.importorskip("triton")
    from tests.corpus.triton_matmuls import Matmul

    matmul = Matmul(style, dtypes, (240, 48, 144), (128, 32, 32), **options)
    assert matmul.agrees(matmul.compiled())

"""The emulator's tensor cores and asynchronous copies. `benchmarks.ptx.foreign_products` runs others' code."""

import numpy as np
import pytest

from kernelgen.printers.source import Source
from ptxopt.emulator.errors import KernelFaultError
from tests.fuzz.running import ptx_of
from tests.support.ptx import launcher, run

WMMA = """
#include <mma.h>
using namespace nvcuda::wmma;
template <int M, int N, typename T, typename Sum, typename A, typename B>
__device__ void product(T *a, T *b, Sum *c, int a_stride, int b_stride) {
    fragment<matrix_a, M, N, 16, T, A> left;
    fragment<matrix_b, M, N, 16, T, B> right;
    fragment<accumulator, M, N, 16, Sum> sum;
    load_matrix_sync(left, a, a_stride), load_matrix_sync(right, b, b_stride);
    load_matrix_sync(sum, c, 32, mem_row_major);
    mma_sync(sum, left, right, sum);
    for (int i = 0; i < sum.num_elements; i++) sum.x[i] = sum.x[i] + sum.x[i];
    store_matrix_sync(c + 1024, sum, 32, mem_col_major);
}
extern "C" __global__ void square(half *a, half *b, float *c) {
    product<16, 16, half, float, row_major, col_major>(a, b, c, 32, 32);
}
extern "C" __global__ void tall(half *a, half *b, half *c) {
    product<32, 8, half, half, col_major, row_major>(a, b, c, 32, 32);
}
extern "C" __global__ void wide(signed char *a, signed char *b, int *c) {
    product<8, 32, signed char, int, row_major, row_major>(a, b, c, 32, 32);
}
"""


def test_wmma_as_nvidias_header_writes_it():
    ptx, generator = ptx_of(Source(WMMA, ""), 80), np.random.default_rng(0)
    for name, m, n, dtypes, turned in (
        ("square", 16, 16, "eef", "b"),
        ("tall", 32, 8, "eee", "a"),
        ("wide", 8, 32, "bbi", ""),
    ):
        a, b, c = arrays = [
            generator.integers(-5, 6, (rows, 32)).astype(kind) for rows, kind in zip((32, 32, 64), dtypes, strict=True)
        ]
        left, right = (each.T if which in turned else each for which, each in zip("ab", (a, b), strict=True))
        expected = 2 * (left[:m, :16].astype(int) @ right[:16, :n].astype(int) + c[:m, :n])
        launcher(ptx, name, *arrays)(1, 32)
        np.testing.assert_array_equal(c[32:].T[:m, :n], expected)


PLACES = "mad.wide.u32 %p0, %t, 16, %p0; mov.u32 %r0, s; mad.lo.u32 %r0, %t, 16, %r0;"
COPY = "cp.async.cg.shared.global [%r0], [%p0], 16, 12; cp.async.commit_group;"
BACK = "ld.shared.v4.b32 {%r1, %r2, %r3, %r4}, [%r0]; st.global.v4.b32 [%p0], {%r4, %r3, %r2, %r1};"


def test_an_asynchronous_copy_arrives_when_it_is_waited_for_and_fills_with_zeros():
    run(PLACES + COPY + "cp.async.commit_group; cp.async.wait_group 1;" + BACK, x := np.ones((64, 4), np.int32))
    assert x.tolist() == [[0, 1, 1, 1]] * 64


@pytest.mark.parametrize(
    ("between", "cause"),
    [
        ("bar.sync 0;", "the asynchronous copy to it on line 2 was not waited for"),
        ("cp.async.wait_group 1;", "was not waited for"),
        ("cp.async.wait_all; xor.b32 %r0, %r0, 512;", "never written|race"),
    ],
)
def test_reading_a_copy_too_early(between, cause):
    with pytest.raises(KernelFaultError, match=cause) as fault:
        run(PLACES + COPY + between + BACK, np.ones((64, 4), np.int32))
    assert fault.value.silent_on_a_gpu


def test_matrices_are_stored_as_they_are_loaded():
    moves = """ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%r1, %r2, %r3, %r4}, [%r0];
        stmatrix.sync.aligned.m8n8.x4.shared.b16 [%r0], {%r1, %r2, %r3, %r4};
        ld.shared.v4.b32 {%r1, %r2, %r3, %r4}, [%r0]; st.global.v4.b32 [%p0], {%r1, %r2, %r3, %r4};"""
    x = np.arange(256, dtype=np.int16).reshape(4, 8, 8)
    run(
        PLACES + "cp.async.ca.shared.global [%r0], [%p0], 16; cp.async.wait_all;" + moves, found := x.copy(), threads=32
    )
    np.testing.assert_array_equal(found, x.swapaxes(1, 2))


@pytest.mark.parametrize(
    ("metadata", "threads", "cause"), [(0x44444441, 32, "invalid metadata 0x1"), (0x44444444, 16, "all 32 lanes")]
)
def test_a_sparse_product_that_is_undefined(metadata, threads, cause):
    four = "{%r1, %r2, %r3, %r4}"
    product = (
        f"mma.sp::ordered_metadata.sync.aligned.m16n8k64.row.col.s32.s8.s8.s32 {four}, {four}, {four}, {four}, %r5, 0;"
    )
    with pytest.raises(KernelFaultError, match=cause):
        run(f"mov.b32 %r5, {metadata}; {product}", np.ones(1), threads=threads)

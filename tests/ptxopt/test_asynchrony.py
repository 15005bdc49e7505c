"""What the emulator reports of mbarriers, bulk copies and wgmma. `benchmarks.ptx.deletions` tries others' kernels."""

import functools
import re

import numpy as np
import pytest

from ptxopt.emulator.errors import KernelFaultError
from ptxopt.tensor_maps import DATA_TYPES, Tiling
from tests import corpus
from tests.mutants.deletions import deletions
from tests.support.project import KERNELS
from tests.support.ptx import Mapped, launcher, run


@functools.cache
def pipeline_ptx():
    return corpus.nvcc(KERNELS / "pipeline.cu", arch="compute_90a")


def run_pipeline(ptx=None, surplus=0, flip=0):
    a, b = (np.random.default_rng(0).integers(-3, 4, (rows, 296)).astype(np.float16) for rows in (250, 16))
    c = np.zeros((250, 16), np.float32)

    def mapped(array, box, swizzle):
        return Mapped(
            array, Tiling(0, DATA_TYPES[array.dtype.name], array.shape[::-1], array.strides[:1], box, (), swizzle)
        )

    maps = mapped(a, (64, 64), 3), mapped(b, (64, 8), 3), np.int32(5), mapped(c, (16, 64), 0)
    counts = launcher(ptx or pipeline_ptx(), None, *maps, np.int32(surplus), np.int32(flip))(4, 256, unwritten=0xFF)
    np.testing.assert_array_equal(c, a.astype(int) @ b.astype(int).T)
    return counts.totals


def line_of(text):
    return pipeline_ptx().partition(text)[0].count("\n") + 1


def test_a_pipeline_with_multicast_is_right_and_counted():
    counts = run_pipeline()
    assert counts["bulk_load_bytes"] == (250 + 2 * 16) * 296 * 2 and counts["bulk_store_bytes"] == 250 * 16 * 4
    assert counts["warpgroup_work"] == 256 * 16 * 320


def test_each_wait_and_fence_is_missed_when_it_is_deleted():
    expected = {
        "fence.mbarrier_init": "shared-memory race",
        "barrier.cluster.wait": "no mbarrier|shared-memory race|may not have started",
        "mbarrier.try_wait": "wrong phase|was not waited for",
        "wgmma.fence": "no wgmma.fence",
        "wgmma.wait_group": "wgmma .*was not waited for",
        "fence.proxy": "no fence.proxy.async",
        "cp.async.bulk.wait_group": "the block exits",
    }
    every = list(deletions(pipeline_ptx()))
    assert len(every) == 8
    for deletion in every:
        (words,) = (words for start, words in expected.items() if deletion.instruction.startswith(start))
        with pytest.raises(KernelFaultError, match=rf"PTX line \d+.*({words})"):
            run_pipeline(deletion.ptx)


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ({"surplus": 16}, "wrong byte count: it waits for ever.* 10256 bytes, as told on line {}, .* bring 10240"),
        ({"surplus": -16}, "wrong byte count: .* 10224 bytes, as told on line {}, .* bring 10240"),
        ({"surplus": -1024}, "wrong byte count or phase: .* told on line {} to expect 9216"),
        ({"flip": 1}, "was not waited for|wrong phase"),
        ({"flip": 2}, "deadlocked barrier: .* is the count or the parity wrong"),
    ],
)
def test_a_wrong_count_or_parity_is_reported(fault, words):
    with pytest.raises(KernelFaultError, match=words.format(line_of("arrive.expect_tx"))):
        run_pipeline(**fault)


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("u32 216", "u32 224", "deadlocked setmaxnreg: it wants 224 registers and has 128"),
        ("dec.sync.aligned.u32 40", "dec.sync.aligned.u32 136", "cannot go from 128 registers to 136"),
        ("wgmma.commit_group.sync.aligned;", "", "not committed|wgmma from it"),
        ("bar.sync 1, 128;", "", "shared-memory race"),
    ],
)
def test_other_faults_of_the_pipeline(old, new, words):
    with pytest.raises(KernelFaultError, match=words):
        run_pipeline(pipeline_ptx().replace(old, new))


# The tile is at `s`, and an mbarrier for COUNT arrivals follows it. %q0 holds for thread 0, and %q1 for thread 32.
def _start(count=1):
    return f"""setp.eq.u32 %q0, %t, 0; setp.eq.u32 %q1, %t, 32;
        @%q0 mbarrier.init.shared.b64 [s+1024], {count}; mov.u32 %r5, s;
        mad.lo.u32 %r5, %t, 4, %r5; mad.wide.u32 %d0, %t, 4, %p0; mad.wide.u32 %d1, %t, 4, %p1; bar.sync 0;"""


def _wait(parity=0):
    return f"{{ again: mbarrier.try_wait.parity.shared.b64 %q2, [s+1024], {parity}; @!%q2 bra again; }}"


def _load(by="%q0"):
    copy = "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [s], [%p1], 256, [s+1024];"
    return f"@{by} mbarrier.arrive.expect_tx.shared.b64 _, [s+1024], 256; @{by} {copy}"


_COPY_OUT = "ld.shared.u32 %r0, [%r5]; st.global.u32 [%d0], %r0;"
_FILL = "ld.global.u32 %r0, [%d1]; st.shared.u32 [%r5], %r0;"
_STORE = "@%q0 cp.async.bulk.global.shared::cta.bulk_group [%p0], [s], 256; cp.async.bulk.commit_group;"
_STORED, _READ = "cp.async.bulk.wait_group 0;", "cp.async.bulk.wait_group.read 0;"
_FENCE, _SYNC, _ARRIVE = "fence.proxy.async;", "bar.sync 0;", "mbarrier.arrive.shared.b64 _, [s+1024];"
_ONE_ARRIVES = f"and.b32 %r1, %t, 31; setp.eq.u32 %q2, %r1, 31; @%q2 {_ARRIVE}"
_SMALL = "cp.async.ca.shared.global [%r5], [%d1], 4; cp.async.mbarrier.arrive.noinc.shared.b64 [s+1024];"
_SWAP = "xor.b32 %r5, %r5, 132; xor.b64 %d0, %d0, 132;"  # for another lane of the other warp
_REWRITE = "ld.global.u32 %r0, [%d1]; st.global.u32 [%d1], 77; st.global.u32 [%d1], %r0;"
_LOOK = "ld.global.u32 %r0, [%d0]; st.global.u32 [%d1], %r0;"
_TOKEN = (
    "mbarrier.arrive.shared.b64 %d2, [s+1024]; { on: mbarrier.test_wait.shared.b64 %q2, [s+1024], %d2; @!%q2 bra on; }"
)
_PEEK = "mbarrier.try_wait.parity.shared.b64 %q2, [s+1024], 0;"

# Each copies the second array to the first. With it is what is reported, or None.
SNIPPETS = {
    "a wait": ([_start(), _load(), _wait(), _COPY_OUT], None),
    "a wait before the copy": ([_start(), _load("%q1"), _wait(), _COPY_OUT], None),
    "a barrier for a wait": ([_start(), _load(), _SYNC, _COPY_OUT], "bulk copy to it on line 5 was not waited for"),
    "one try for a wait": ([_start(), _load(), _SYNC, _PEEK, _COPY_OUT], "was not waited for"),
    "one thread's wait": ([_start(), _load(), "@!%q1 bra on;", _wait(), "on:", _SYNC, _COPY_OUT], None),
    "the last phase's parity": ([_start(), _load(), _SYNC, _wait(1), _COPY_OUT], "wrong phase"),
    "no wait at all": ([_start(), _load()], "the block exits, but this bulk copy to"),
    "a reload": ([_start(), _load(), _wait(), _COPY_OUT, _SYNC, _load(), _wait(1)], None),
    "a reload too soon": ([_start(), _load("%q1"), _wait(), _SYNC, _COPY_OUT, _load("%q1"), _wait(1)], "race"),
    "a reload that comes first": ([_start(), _load(), _wait(), _SYNC, _COPY_OUT, _load(), _wait(1)], "race"),
    "a fence by the writers": ([_start(), _FILL, _FENCE, _SYNC, _STORE, _READ], None),
    "a fence by the reader": ([_start(), _FILL, _SYNC, _FENCE, _STORE, _READ], None),
    "a fence too soon": ([_start(), _FENCE, _FILL, _SYNC, _STORE, _READ], "missing fence"),
    "a fence by one writer": ([_start(), _FILL, f"@%q0 {_FENCE}", _SYNC, _STORE, _READ], "missing fence"),
    "a global fence": ([_start(), _FILL, "fence.proxy.async.global;", _SYNC, _STORE, _READ], "missing fence"),
    "a write to a source": ([_start(), _FILL, _FENCE, _SYNC, _STORE, _SYNC, _FILL, _READ], "bulk copy from it"),
    "a read of a stored tile": ([_start(), _FILL, _FENCE, _SYNC, _STORE, _STORED, _SYNC, _LOOK], None),
    "a wait for reads alone": ([_start(), _FILL, _FENCE, _SYNC, _STORE, _READ, _SYNC, _LOOK], "global-memory race"),
    "a load of a write": ([_start(), _REWRITE, _FENCE, _SYNC, _load(), _wait(), _COPY_OUT], None),
    "a load of an unfenced write": ([_start(), _REWRITE, _SYNC, _load(), _wait(), _COPY_OUT], "missing fence"),
    "arrivals of all": ([_start(64), _FILL, _TOKEN, _SWAP, _COPY_OUT], None),
    "arrivals too soon": ([_start(64), _ARRIVE, _FILL, _wait(), _SWAP, _COPY_OUT], "no barrier between"),
    "arrivals for a warp": ([_start(2), _FILL, "bar.warp.sync -1;", _ONE_ARRIVES, _wait(), _SWAP, _COPY_OUT], None),
    "arrivals of one lane": ([_start(2), _FILL, _ONE_ARRIVES, _wait(), _SWAP, _COPY_OUT], "no barrier between"),
    "too many arrivals": ([_start(32), _ARRIVE], "wrong phase"),
    "too few arrivals": ([_start(65), _ARRIVE, _wait()], "lacks 1 of its 65 arrivals"),
    "small copies": ([_start(64), _SMALL, _wait(), _SWAP, _COPY_OUT], None),
    "small copies and a barrier": ([_start(64), _SMALL, _SYNC, _SWAP, _COPY_OUT], "asynchronous copy to it"),
    "small copies and their own wait": ([_start(64), _SMALL, "cp.async.wait_all;", _SYNC, _SWAP, _COPY_OUT], None),
    "no barrier after init": ([_start(64).removesuffix(_SYNC), _ARRIVE], "no barrier between"),
}  # fmt: skip


@pytest.mark.parametrize("name", SNIPPETS)
def test_a_snippet_gets_its_verdict(name):
    (lines, words), (y, x) = SNIPPETS[name], np.arange(128, dtype=np.uint32).reshape(2, 64)
    if words:
        with pytest.raises(KernelFaultError, match=words):
            run("\n".join(lines), y, x)
    else:
        run("\n".join(lines), y, x)
        np.testing.assert_array_equal(y, np.arange(64, 128))


@pytest.mark.parametrize("waits", [True, False])
@pytest.mark.parametrize(
    "send",
    [
        "ld.global.u32 %r0, [%d1]; st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.u32 [%r2], %r0, [%r3];",
        "ld.global.u32 %r0, [%d1]; st.shared.u32 [%r5+512], %r0; fence.proxy.async; bar.sync 0;"
        "@%q0 cp.async.bulk.shared::cluster.shared::cta.mbarrier::complete_tx::bytes [%r2], [s+512], 256, [%r3];",
    ],
    ids=["st.async", "bulk"],
)
def test_blocks_send_to_each_other(send, waits):
    y, x = np.arange(256, dtype=np.uint32).reshape(2, 2, 64)
    sync = "barrier.cluster.arrive; barrier.cluster.wait;"
    places = """mov.u32 %r4, %ctaid.x; mad.wide.u32 %d0, %r4, 256, %d0; mad.wide.u32 %d1, %r4, 256, %d1;
        xor.b32 %r4, %r4, 1; mapa.shared::cluster.u32 %r2, %r5, %r4;
        mov.u32 %r3, s+1024; mapa.shared::cluster.u32 %r3, %r3, %r4;"""
    expect = "@%q0 mbarrier.arrive.expect_tx.shared.b64 _, [s+1024], 256;"
    body = " ".join([_start(), places, sync, expect, send, _wait() if waits else sync, _COPY_OUT, sync])
    if waits:
        run(body, y, x, blocks=2, cluster=(2, 1, 1))
        np.testing.assert_array_equal(y, x[::-1])
    else:
        with pytest.raises(KernelFaultError, match=r"to it on line [67] was not waited for"):
            run(body, y, x, blocks=2, cluster=(2, 1, 1))


def test_an_accumulator_may_be_moved_before_its_wait_but_not_used():
    product = "wgmma.mma_async.sync.aligned.m64n8k32.s32.s8.s8 {%r0, %r1, %r2, %r3}, %d2, %d2, 0;"
    start = f"""mov.u32 %r5, s; mad.lo.u32 %r4, %t, 4, %r5; st.shared.u32 [%r4], 0x02020202;
        fence.proxy.async; bar.sync 0; shr.u32 %r5, %r5, 4; cvt.u64.u32 %d2, %r5;
        wgmma.fence.sync.aligned; {product} wgmma.commit_group.sync.aligned;"""
    end, y = "wgmma.wait_group.sync.aligned 0; st.global.u32 [%p0], %r4;", np.zeros(1, np.int32)
    run(f"{start} mov.b32 {{%h0, %h1}}, %r0; mov.b32 %r4, {{%h0, %h1}}; {end}", y, threads=128, target="sm_90a")
    assert y[0] == 32 * 4
    for between, words in (("mov.b32 %r5, %r0; add.s32 %r4, %r5, 0;", "reads"), ("mov.b32 %r1, 0;", "writes")):
        message = rf"PTX line 5.*register race: it {words} an accumulator of the wgmma on line 4"
        with pytest.raises(KernelFaultError, match=message) as fault:
            run(f"{start}\n{between} {end}", y, threads=128)
        assert fault.value.silent_on_a_gpu


LIBRARY = """
#include <cuda/barrier>
extern "C" __global__ void reverse(int *y, const int *x) {
    __shared__ alignas(16) int tile[64];
    __shared__ cuda::barrier<cuda::thread_scope_block> barrier;
    if (!threadIdx.x) init(&barrier, 64);
    __syncthreads();
    for (int at = 0; at < 192; at += 64) {
        if (at == 64) cuda::memcpy_async(tile + threadIdx.x, x + at + threadIdx.x, cuda::aligned_size_t<4>(4), barrier);
        else if (!threadIdx.x) cuda::memcpy_async(tile, x + at, cuda::aligned_size_t<16>(256), barrier);
        barrier.arrive_and_wait();
        y[at + threadIdx.x] = tile[63 - threadIdx.x];
        barrier.arrive_and_wait();
    }
}
"""


def test_the_barrier_of_nvidias_library(tmp_path):
    (tmp_path / "k.cu").write_text(LIBRARY)
    ptx, (y, x) = corpus.nvcc(tmp_path / "k.cu", "-w", arch="sm_90"), np.arange(384, dtype=np.int32).reshape(2, 3, 64)
    assert re.search(r"cp\.async\.bulk", ptx)
    launcher(ptx, None, y, x)(1, 64)
    np.testing.assert_array_equal(y, x[:, ::-1])

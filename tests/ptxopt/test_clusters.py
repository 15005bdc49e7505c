"""Cooperative grids and clusters on the emulator, as nvcc compiles cooperative_groups."""

import functools

import numpy as np
import pytest

from ptxopt.emulator.errors import KernelFaultError, LaunchError
from tests import corpus
from tests.support.project import KERNELS
from tests.support.ptx import launcher

THREADS = 64


@functools.cache
def compiled():
    return corpus.nvcc(KERNELS / "clusters.cu", arch="sm_90")


def run(name, blocks, threads=THREADS, **options):
    """x and y, with a row for each block, and the counts."""
    x = np.random.default_rng(0).integers(1, 10**6, (np.prod(blocks), THREADS), np.int32)
    y = np.zeros_like(x)
    return x, y, launcher(compiled(), name, y, y.copy(), x)(blocks, threads, **options)


def passed_on(x, size):
    return np.roll(x.reshape(-1, size, THREADS), -1, axis=1).reshape(x.shape)


@pytest.mark.parametrize(
    ("name", "blocks", "cluster"), [("grid_sync", 200, None), ("grid_sync", 12, (4, 1, 1)), ("own_barrier", 5, None)]
)
def test_a_grid_meets_at_its_barrier_and_is_never_sampled(name, blocks, cluster):
    x, y, counts = run(name, blocks, cooperative=True, cluster=cluster, budget=1)
    assert (y == np.roll(x, -3, axis=0) + 3).all()
    assert counts.blocks_run == blocks


@pytest.mark.parametrize("name", ["grid_reads_early", "grid_writes_early", "own_reads_early"])
@pytest.mark.parametrize("blocks", [2, 7])
def test_a_missing_sync_between_two_others_is_a_race(name, blocks):
    with pytest.raises(KernelFaultError, match=r"global-memory race.*no barrier between"):
        run(name, blocks, cooperative=True)


def test_a_group_of_several_warps():
    x, y, _ = run("sum_by_two_warps", 3)
    assert (y == (x.sum(1) - x.min(1))[:, None]).all()


def test_a_sync_without_a_cooperative_launch_says_so():
    with pytest.raises(KernelFaultError, match="cooperative = true"):
        run("grid_sync", 4)


@pytest.mark.parametrize("name", ["pass_on", "pass_through_global", "pass_by_storing"])
def test_blocks_of_a_cluster_pass_data(name):
    for size in (1, 2, 3, 8):
        x, y, _ = run(name, 24, cluster=(size, 1, 1))
        assert (y == passed_on(x, size)).all()


def test_a_declared_cluster_is_used_and_is_sampled_whole():
    x, y, sampled = run("in_fours", 40, budget=1)
    written = y.any(axis=1)
    assert (sampled.blocks, sampled.blocks_run, written.sum()) == (40, 12, 16)
    assert (y == passed_on(x, 4))[written].all()
    assert sampled.totals == run("in_fours", 40)[2].totals


def test_atomics_reach_other_blocks_and_one_thread_signals_for_its_cluster():
    x, y, _ = run("histogram", 12, cluster=(4, 1, 1), budget=1)
    assert (y[:4].ravel() == np.bincount(x.ravel() % 256, minlength=256)).all()


def test_special_registers():
    _, y, _ = run("places", (4, 6), threads=1, cluster=(2, 3, 1))
    places = [(x, y) for y in range(6) for x in range(4)]
    expected = [[x % 2 + y % 3 * 2, 6, x // 2 + y // 3 * 2, y % 3, 2, 1, 5] for x, y in places]
    assert y.reshape(-1, 8)[:24].tolist() == [[*row, 2 + (row[0] == 5)] for row in expected]


@pytest.mark.parametrize(
    ("name", "finding", "is_silent"),
    [
        ("no_first_sync", "may not have started", False),
        ("reads_early", r"shared-memory race.* of block \(\d,0,0\)", True),
        ("relaxed", "shared-memory race", True),
        ("stores_after_arriving", "shared-memory race", True),
        ("exits_early", r"block \(0,0,0\), which (has|may have) exited", False),
        ("owner_exits", r"block \(1,0,0\), which (has|may have) exited", False),
        ("unwritten", r"never written, at byte \d+ of block", True),
        ("no_rank", "the rank 2 is out of bounds", False),
        ("beyond", r"outside every shared array of block", False),
        ("never_arrives", r"deadlocked barrier.*of block \(1,0,0\) waits", False),
    ],
)
def test_mistakes_in_a_cluster(name, finding, is_silent):
    with pytest.raises(KernelFaultError, match=finding) as fault:
        run(name, 4, cluster=(2, 1, 1))
    assert fault.value.silent_on_a_gpu == is_silent


@pytest.mark.parametrize(
    ("name", "blocks", "size", "cause"),
    [
        ("in_fours", 8, 2, "__cluster_dims__"),
        ("in_fours", 6, None, "not a multiple"),
        ("at_most_two", 8, 4, "the limit for it is 2"),
        ("pass_on", 16, 16, "the limit for it is 8"),
    ],
)
def test_clusters_that_a_gpu_refuses(name, blocks, size, cause):
    with pytest.raises(LaunchError, match=cause):
        run(name, blocks, cluster=size and (size, 1, 1))

"""The kernels that check a trial on the GPU, against the same checks on the host."""

import tempfile
from pathlib import Path

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from farm.records.kernel import DTYPE_BYTES, Arg, Method, Workload, is_inexact
from farm.targets.cuda.context import context_of
from farm.targets.cuda.masters import masters_of
from farm.targets.cuda.runner import CudaRunner
from farm.workers.arrays import as_bytes, dtype_of
from farm.workers.buffers import GUARD_BYTES, Master, Region
from farm.workers.compare import Expectation
from tests.support.device import call_in

REALS = [0, -0.0, 1, 1.0625, 1.25, -1, 3e-5, 60_000, np.inf, -np.inf, np.nan]


def elements(dtype):
    if "complex" in dtype:
        huge = [1e200, 1.05e200] if dtype == "complex128" else []
        return st.builds(complex, *[st.sampled_from(REALS + huge)] * 2)
    if is_inexact(dtype) or dtype == "bool":
        return st.sampled_from(REALS if is_inexact(dtype) else [False, True])
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    return st.sampled_from([low, low + 1, max(low, -1), 0, 1, 3, 100, 104, 120, high - 1, high])


@st.composite
def comparisons(draw):
    """A few pairs, anywhere among many that are equal."""
    dtype, size = draw(st.sampled_from(list(DTYPE_BYTES))), draw(st.sampled_from([1, 7, 300, 9001]))
    got, expected = np.ones((2, size), dtype_of(dtype))
    for at in draw(st.lists(st.integers(0, size - 1), min_size=1, max_size=6)):
        got[at], expected[at] = draw(elements(dtype)), draw(elements(dtype))
    rtol, atol = draw(st.sampled_from([(0, 0), (0.1, 0), (0, 2.5), (0.1, 1e-3)]))
    return Arg("y", dtype, "out", (size,)), as_bytes(got), as_bytes(expected), Method(rtol=rtol, atol=atol)


def compare_with_the_host():
    device = CudaRunner.devices(None)[0]

    @settings(max_examples=400, derandomize=True, deadline=None, database=None)
    @given(comparisons())
    def check(comparison):
        arg, got, expected, method = comparison
        runner = CudaRunner(device, Workload("", (arg,), method), {}, Path(tempfile.gettempdir()))
        buffers, expectation, width = runner.buffers(), Expectation(arg, expected, method), DTYPE_BYTES[arg.dtype]
        buffers.restore(Region(arg, GUARD_BYTES, Master(object(), got)))
        (first,) = buffers.differences([Region(arg, GUARD_BYTES, Master(object(), expected))])
        assert ([] if first is None else [first // width]) == list(np.flatnonzero(got != expected)[:1] // width)
        there, here = buffers.mismatch(arg, expectation, None), expectation.mismatch(got)
        assert (there and expectation.describe(there)) == (here and expectation.describe(here))
        runner.close()

    check()


def test_the_verdicts_are_the_hosts(gpu):
    call_in(gpu, compare_with_the_host)


def damage_a_master():
    context = context_of(CudaRunner.devices(None)[0])
    masters, master = masters_of(context), Master("x", np.arange(100_003).astype(np.uint8))
    for at in (0, 50_000, 100_002):
        context.driver.upload(masters.address(master) + at, np.full(1, 255, np.uint8))
        masters.begin_job()
        context.driver.download(copy := np.empty_like(master.content), masters.address(master))
        assert (copy == master.content).all()


def test_a_stray_write_into_a_kept_input_is_undone(gpu):
    call_in(gpu, damage_a_master)

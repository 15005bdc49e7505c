"""Whether another process on a real GPU is told by the work that it does."""

import contextlib
import subprocess
import sys

import pytest

from tests.support.device import IS_REHEARSAL
from tests.support.kernel_specs import gpu_spec
from tests.support.rig import Rig

NEIGHBOUR = """
import sys
from farm.targets.cuda.runner import CudaRunner
from farm.targets.cuda.context import context_of
context = context_of(CudaRunner.devices(None)[0])
print(flush=True)
while sys.argv[1] == "working":
    context.delay(50_000_000)
    context.driver.synchronize(context.stream)
input()
"""


@pytest.mark.gpu
@pytest.mark.parametrize("state", ["idle", "working"])
def test_only_a_neighbour_that_works_disturbs(project, state):
    if IS_REHEARSAL and state == "working":
        pytest.skip("needs two processes on one real GPU")
    command = [sys.executable, "-c", NEIGHBOUR, state]
    with contextlib.ExitStack() as stack:
        neighbour = stack.enter_context(subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE))
        stack.callback(neighbour.kill)
        assert neighbour.stdout.readline() == b"\n"
        conditions = stack.enter_context(Rig(gpu_spec(project))).trial().conditions
    assert ("another process" in conditions.get("disturbed", "")) == (state == "working"), conditions

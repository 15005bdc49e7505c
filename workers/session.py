"""A runner with a workload's data on it, inside a sandbox."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from farm.records.data_sets import Fence, Guard
from farm.records.device import Device
from farm.records.job import Build
from farm.records.kernel import Workload
from farm.records.measurement import CandidateError
from farm.workers.arrays import Bytes, input_path, map_file
from farm.workers.check import Checker
from farm.workers.compare import Expectation
from farm.workers.runner import Loaded, Runner
from farm.workers.sandbox import child


@contextlib.contextmanager
def blaming(owner: int) -> Iterator[None]:
    child.step(owner)
    try:
        yield
    except CandidateError as error:
        error.owner = owner
        raise


def _inputs(workload: Workload, folder: Path) -> dict[str, Bytes]:
    return {arg.name: map_file(input_path(folder, arg)) for arg in workload.args if arg.has_data}


class Session:
    """A runner with the checker of its buffers."""

    def __init__(self, runner: Runner, checker: Checker) -> None:
        self.runner, self.checker = runner, checker
        self.expectations: dict[str, Expectation] = {}

    def load(self, owner: int, build: Build) -> Loaded:
        with blaming(owner):
            return self.runner.load(build)

    def switch_to(self, workload: Workload, data_folder: Path, guard: Guard) -> None:
        self.runner.switch_to(workload, data := _inputs(workload, data_folder))
        self.checker = Checker(self.runner.buffers(), workload, data, guard)

    def checked_call(self, owner: int, kernel: Loaded, second: bool) -> float:
        with child.waiting():
            self.checker.prepare(second)
        with blaming(owner):
            time_ms = kernel.call()
            with child.waiting(owner):
                self.checker.inspect(self.expectations, kernel.unchecked)
        return time_ms

    def outputs_of(self, kernel: Loaded, second: bool) -> dict[str, Bytes]:
        self.checked_call(0, kernel, second)
        with child.waiting():
            return self.checker.outputs()


@contextlib.contextmanager
def open_session(
    runner_class: type[Runner],
    device: Device,
    workload: Workload,
    data_folder: Path,
    folder: Path,
    fence: Fence | None = None,
) -> Iterator[Session]:
    with child.waiting():
        runner = runner_class(device, workload, data := _inputs(workload, data_folder), folder)
        if fence:
            runner.fence(fence)
    with contextlib.closing(runner):
        yield Session(runner, Checker(runner.buffers(), workload, data))

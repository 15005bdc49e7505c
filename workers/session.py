"""A runner with a workload's data on it, inside a sandbox."""

import contextlib
from collections.abc import Iterator, Sequence
from pathlib import Path

from farm.records.data_sets import Fence, Guard
from farm.records.device import Device
from farm.records.job import Build, with_room_for
from farm.records.kernel import Arg, Workload
from farm.records.measurement import CandidateError
from farm.workers.arrays import Bytes, input_path, map_file
from farm.workers.check import Checker
from farm.workers.compare import Expectation
from farm.workers.runner import Loaded, Runner
from farm.workers.sandbox import child
from farm.workers.tolerances import expectations
from farm.workers.user_check import UserCheck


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

    def __init__(self, runner: Runner, workload: Workload, data_folder: Path) -> None:
        self.runner, self._workload, self._data_folder = runner, workload, data_folder
        self.checker = Checker(runner.buffers(), workload, _inputs(workload, data_folder))
        self.expectations: dict[str, Expectation] = {}
        self._user_check: UserCheck | None = None
        self._workspaces: dict[Loaded, Sequence[Arg]] = {}

    def expect(self, folder: Path, jittered: Sequence[Path] = ()) -> None:
        """Compare each call's outputs with those in `folder`. `jittered` has those of its jittered copies."""
        if self._workload.method.has_verify:
            self._user_check = UserCheck(self._workload, self._data_folder, folder)
        else:
            self.expectations = expectations(self._workload, folder, jittered)

    def load(self, owner: int, build: Build) -> Loaded:
        with blaming(owner):
            self._workspaces[kernel := self.runner.load(build)] = build.workspaces
        return kernel

    def switch_to(self, workload: Workload, data_folder: Path, guard: Guard) -> None:
        self._workload, self._data_folder = workload, data_folder
        self.runner.switch_to(workload, data := _inputs(workload, data_folder))
        self.checker = Checker(self.runner.buffers(), workload, data, guard)

    def checked_call(self, owner: int, kernel: Loaded, second: bool) -> float:
        with child.waiting():
            self.checker.prepare(second, self._workspaces[kernel])
        with blaming(owner):
            time_ms = kernel.call()
            with child.waiting(owner):
                self.inspect(kernel)
        return time_ms

    def inspect(self, kernel: Loaded) -> None:
        """Raise `CandidateError` if its calls since the last checked one began did wrong."""
        self.checker.inspect(self.expectations, kernel.unchecked)
        if self._user_check:
            self._user_check.require_agreement(self.checker.outputs())

    def outputs_of(self, kernel: Loaded, second: bool) -> dict[str, Bytes]:
        self.checked_call(0, kernel, second)
        with child.waiting():
            return self.checker.outputs()


@contextlib.contextmanager
def open_session(
    runner_class: type[Runner],
    device: Device,
    workload: Workload,
    builds: Sequence[Build],
    data_folder: Path,
    folder: Path,
    fence: Fence | None = None,
) -> Iterator[Session]:
    workload = with_room_for(workload, builds)
    with child.waiting():
        runner = runner_class(device, workload, _inputs(workload, data_folder), folder)
        if fence:
            runner.fence(fence)
    with contextlib.closing(runner):
        yield Session(runner, workload, data_folder)

"""What the scheduler runs on each device type, in the place of a `DeviceQueue`, for a kernel with dynamic variables."""

from collections.abc import Sequence

from farm.records.device import DeviceType
from farm.records.errors import FarmError
from farm.records.ranges import RangeResult
from farm.spec.problem import Problem
from farm.spec.ranges import ShapeRange
from farm.tuning.executor_client import DeviceTypeGoneError, ExecutorClient, LostJobError
from farm.tuning.ranges.allowance import Allowance
from farm.tuning.ranges.range_tuner import Command, RangeTuner
from farm.tuning.ranges.site import Site
from farm.tuning.workloads import Workloads

Allowances = dict[tuple[ShapeRange, str], Allowance]  # they outlast a lost cluster


class RangeQueue:
    """Tunes a kernel's ranges one after another. It has one for each value of the variables that are not dynamic."""

    def __init__(
        self,
        command: Command,
        allowances: Allowances,
        client: ExecutorClient,
        workloads: Workloads,
        device_type: DeviceType,
        problems: Sequence[Problem],
    ) -> None:
        self._command, self._allowances, self._place = command, allowances, (client, workloads, device_type)
        self.misfits: dict[Problem, FarmError] = {}
        self._ranges: dict[ShapeRange, list[Problem]] = {}
        self._tuners: list[RangeTuner] = []
        for problem in problems:
            try:
                problem.space(device_type)
                self._ranges.setdefault(problem.kernel.range_at(problem.shape), []).append(problem)
            except FarmError as misfit:
                self.misfits[problem] = misfit

    @property
    def has_advanced(self) -> bool:
        return any(each.has_advanced for each in self._tuners)

    @property
    def results(self) -> list[RangeResult]:
        """The trees that it has stored."""
        return [each.result for each in self._tuners if each.result]

    async def run(self) -> None:
        command = self._command
        for shapes, problems in self._ranges.items():
            site = Site(problems, *self._place, command.run.progress, command.is_local)
            fresh = Allowance(command.search, len(shapes.box))
            allowance = self._allowances.setdefault((shapes, site.device_type.key), fresh)
            self._tuners.append(tuner := RangeTuner(command, site, problems, allowance))
            try:
                await tuner.run()
            except (LostJobError, DeviceTypeGoneError) as error:
                raise FarmError(f"{site}: the workers were lost before its tree was checked; tune it again") from error

    def close(self, is_final: bool) -> None:
        """Each round of shapes has closed its own tasks."""

"""One `tune` from start to end: check the input, start the workers, open the store, run, and clean up."""

import asyncio
import contextlib
import dataclasses
import functools
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from farm.records.candidate import Shape
from farm.records.device import DeviceType
from farm.records.errors import FarmError, NoResultError
from farm.records.passwords import hidden
from farm.results.result import Result, result_of
from farm.search.expression import ExpressionError
from farm.search.policy.loading import caveat
from farm.search.space import Space
from farm.spec.kernel import Kernel
from farm.spec.problem import Problem, checked_problems
from farm.targets.selection import emulated_arch
from farm.text.formatting import duration_text
from farm.tuning.executor_client import ABSENCE_S, DeviceTypeGoneError, ExecutorClient, LostJobError
from farm.tuning.first_device import WAIT_S
from farm.tuning.interruptible import Interruptible
from farm.tuning.measurer import Measurer
from farm.tuning.options import ResourceOptions, SearchOptions
from farm.tuning.progress import Progress, TaskProgress
from farm.tuning.run import Run
from farm.tuning.scheduler import Queue, Scheduler
from farm.tuning.workloads import Workloads
from farm.workers.executors import OpenExecutor

# The store and the search are slow to import, so they are imported while the workers start.
if TYPE_CHECKING:
    from farm.db.database import Database
    from farm.db.location import Location
    from farm.db.run_storage import RunStorage
    from farm.tuning.budget import Budget
    from farm.tuning.ranges.queue import Allowances
    from farm.tuning.task import TuningTask


@dataclass(frozen=True)
class TuneOptions:
    """Where `tune` runs, and at which shapes."""

    shape: Shape | None = None
    device: str | None = None
    address: str | None = None
    db: "str | os.PathLike[str] | Location | None" = None
    show_progress: bool = False
    open_executor: OpenExecutor | None = None  # in the place of the one that `address` picks
    summary: "Callable[[Database, int], list[str]] | None" = None  # the lines that end a task's progress, by its id
    resources: ResourceOptions = field(default_factory=ResourceOptions)


@dataclass
class TuneOutcome:
    """The winners that `tune` leaves, and how it ended."""

    results: list[Result] = field(default_factory=list)
    interrupted: bool = False
    error: FarmError | None = None  # it may come with results, of the shapes and devices that it spared


class _TuneRun(Run):
    """Somebody waits for it, so after an error in one task, no other starts. A task with no winner is no error."""

    absence_s = ABSENCE_S

    def __init__(self, problems: list[Problem], search: SearchOptions, options: TuneOptions) -> None:
        open_executor = options.open_executor or options.resources.executor_at(options.address)
        super().__init__(open_executor, Progress(options.show_progress))
        self.wait_s = options.resources.wait_s if options.address else None
        self.patience_s = (self.wait_s or WAIT_S) if options.address else ABSENCE_S
        self._problems, self._search, self._options, self._name = (
            problems,
            search,
            options,
            problems[0].kernel.spec.name,
        )
        self.outcome, self.loop = TuneOutcome(), Interruptible()
        self._stack = contextlib.ExitStack()
        self._database: Database | None = None
        self._storage: RunStorage | None = None
        self._tasks: dict[tuple[Problem, str], TuningTask] = {}
        self._fruitless: list[str] = []
        self._allowances: Allowances = {}
        self._chooses_shapes = problems[0].kernel.chooses_shapes(options.shape)

    async def run(self) -> None:
        is_dynamic = bool(self._problems[0].kernel.dynamic)
        with self._stack:
            try:
                await Scheduler(self, self._problems, self._range_queue if is_dynamic else None).run()
                if self.error or self._fruitless:
                    raise self.error or NoResultError("\n".join(self._fruitless))
            except asyncio.CancelledError:
                self._end("interrupted")
            except FarmError as error:
                self.outcome.error = error
                self._end("no result" if isinstance(error, NoResultError) else "error")
            else:
                self._end("done")

    async def prepare(self, workloads: Workloads) -> None:
        if self._database is not None:
            return
        first_data = workloads.prepare(self._problems[0])
        from farm.db.database import Database
        from farm.db.location import Location
        from farm.tuning import budget, device_queue  # noqa: F401

        location = Location.parse(self._options.db)
        self._database = self._stack.enter_context(Database(location, writable=True, warn=self.progress.warn))
        self._database.give_up = lambda: self.loop.interrupted or self.outcome.error is not None
        if self._options.address:
            self.progress.say(f"joining Ray at {self._options.address}")
        await first_data
        if self._options.address:  # it may wait for nodes, which `farm status` should show
            self._begin()

    def wanted_device(self, kernel: Kernel) -> str | None:
        return self._options.device

    def task(
        self, client: ExecutorClient, workloads: Workloads, problem: Problem, device_type: DeviceType, space: Space
    ) -> "TuningTask | None":
        from farm.tuning.task import TuningTask

        search, progress = self._search, TaskProgress(self.progress, problem, device_type.device)
        if earlier := self._tasks.get((problem, device_type.key)):  # on a cluster that was lost
            if earlier.outcome not in (None, "interrupted"):
                return None
            progress = earlier.progress
            search = dataclasses.replace(search, trials=search.trials and max(search.trials - progress.trials, 0))
        progress.set_budget(self._search.trials, self._search.time_s)
        measurer, is_local = Measurer(client, problem, device_type, workloads), self._options.address is None
        task = TuningTask(measurer, space, search, progress, self._begin(), is_local)
        task.stored_id = earlier.winning_task_id if earlier else None
        self._tasks[problem, device_type.key] = task
        return task

    def _range_queue(
        self, client: ExecutorClient, workloads: Workloads, device_type: DeviceType, problems: Sequence[Problem]
    ) -> Queue:
        from farm.tuning.ranges.queue import RangeQueue
        from farm.tuning.ranges.range_tuner import Command

        def report(task: "TuningTask") -> None:
            self._tasks[task.problem, device_type.key] = task

        command = Command(self, self._search, self._begin, report, self._options.address is None, self._chooses_shapes)
        return RangeQueue(command, self._allowances, client, workloads, device_type, problems)

    def budget(self, client: ExecutorClient, device_type: DeviceType, tasks: int) -> "Budget":
        from farm.tuning.budget import PerTaskBudget

        return PerTaskBudget(client, device_type)

    def on_no_workers(self, problems: Sequence[Problem], cause: str) -> None:
        raise FarmError(cause)

    def on_misfit(self, problem: Problem, error: FarmError) -> None:
        raise error

    def on_failure(self, task: "TuningTask", error: Exception) -> None:
        match error:
            case NoResultError():
                self._fruitless.append(f"{task}: {error}")
            case DeviceTypeGoneError():
                self._fruitless.append(f"{task}: no such device could be had for {duration_text(self.patience_s)}")
            case LostJobError():
                self._stop(task, FarmError(f"the workers keep failing: {error}\n`farm doctor` checks a node."))
            case ExpressionError():
                self._stop(task, FarmError(f"{task.problem.kernel.label}: constraints: {error}"))
            case FarmError():
                self._stop(task, error)
            case _:
                raise error

    def _stop(self, task: "TuningTask", error: FarmError) -> None:
        if not self.error and self.progress.tasks.keys() - {task.progress}:
            self.progress.warn(f"{task} has failed, so the run ends after the tasks that are under way: {error}")
        self.error = self.error or error

    def _begin(self) -> "RunStorage":
        from farm.db.run_storage import RunStorage
        from farm.db.status import beat_of_run
        from farm.tuning.heartbeat import Heartbeat

        if self._storage is None:
            assert self._database is not None
            search, options = self._search, self._options
            stored: dict[str, object] = {"trials": search.trials, "time_s": search.time_s, "device": options.device}
            stored |= {"address": options.address, "policy": search.policy and search.policy.name}
            self._storage = RunStorage(self._database, self._name, search.strategy_name, search.seed, stored)
            self.progress.say(f"run {self._storage.run_id}, seed {search.seed}, stored in {self._database.location}")
            beat = functools.partial(beat_of_run, self._storage.run_id)
            self._stack.callback(Heartbeat(self._database.location, self._state, beat).close)
        return self._storage

    def _state(self) -> dict[str, Any]:
        """For `farm status`. How many shapes a range will have is not known beforehand."""
        from farm.tuning.heartbeat import snapshot

        tasks = None if self._chooses_shapes else sum(list(self.planned.values())) or None
        begun = list(self._tasks.values())
        undone = [task for task in begun if task.outcome != "done"]
        done = len(begun) - len(undone)
        share = tasks and (done + sum(min(task.progress.share_done() or 0, 1) for task in undone)) / tasks
        error = self.outcome.error and hidden(str(self.outcome.error))
        return snapshot(self.progress, self.use) | {
            "tasks": tasks,
            "tasks_done": done,
            "progress": share,
            "error": error,
        }

    def _end(self, outcome: str) -> None:
        from farm.db import queries

        if self._database is not None and self._storage is not None:
            rows = queries.tasks_with_winners(self._database, self._name)
            results = {row["id"]: result_of(row) for row in rows if row["time_ms"] is not None}
            device_types = [key for _, key in self.planned]
            tasks = sorted(self._tasks.values(), key=lambda task: device_types.index(task.record.device_type.key))
            if self._chooses_shapes:
                tasks.sort(key=lambda task: [task.problem.shape[name] for name in task.problem.kernel.dynamic])
            ids = dict.fromkeys(task.winning_task_id for task in tasks)
            self.outcome.results = [results[task_id] for task_id in ids if task_id in results]
            self._storage.end(outcome, self._state())
            if self._options.summary and self.progress.is_shown and outcome in ("done", "no result"):
                for task in () if self._chooses_shapes else tasks:
                    if task.task_id is not None:
                        task.progress.summarize(self._options.summary(self._database, task.task_id))


def tune(kernel: Kernel, search: SearchOptions, options: TuneOptions) -> TuneOutcome:
    """Raises `FarmError` for bad input. What goes wrong later is in the outcome, with the results so far."""
    if emulated_arch(options.device, kernel.target) and kernel.method.objective == "energy":
        raise FarmError(f'{kernel.label}: measure.objective is "energy", but an emulator cannot measure energy')
    shapes = kernel.shapes(options.shape)
    if kernel.chooses_shapes(options.shape):  # each range begins with one
        shapes = list({kernel.range_at(shape): shape for shape in reversed(shapes)}.values())[::-1]
    return tune_problems(checked_problems(kernel, shapes, options.address is None), search, options)


def tune_problems(problems: list[Problem], search: SearchOptions, options: TuneOptions) -> TuneOutcome:
    """As `tune`, for problems of one kernel."""
    run, kernel = _TuneRun(problems, search, options), problems[0].kernel
    for warning in filter(
        None,
        [
            *kernel.warnings,
            caveat(search.policy, kernel.spec.name, kernel.searches_transforms, kernel.method.objective),
        ],
    ):
        run.progress.warn(warning)
    try:
        run.loop.run(run.run)
    except FarmError as error:
        run.outcome.error = run.outcome.error or error
    finally:
        run.progress.close()
    run.outcome.interrupted = run.loop.interrupted
    return run.outcome

"""One `tune` from start to end: check the input, start the workers, open the store, run, and clean up."""

import asyncio
import contextlib
import shutil
import tempfile
from dataclasses import dataclass, field

from farm.records.candidate import Shape
from farm.records.errors import FarmError, NoResultError
from farm.results.result import Result, result_of
from farm.search.policy.loading import caveat
from farm.spec.kernel import Kernel
from farm.spec.problem import Problem
from farm.targets.selection import emulated_arch
from farm.text.options import Request
from farm.tuning.executor_client import ExecutorClient
from farm.tuning.interruptible import Interruptible
from farm.tuning.progress import Progress
from farm.tuning.workloads import Workloads
from farm.workers.host_cpu import memory_bytes
from farm.workers.scratch import Scratch


@dataclass
class Outcome:
    results: list[Result] = field(default_factory=list)
    interrupted: bool = False
    error: FarmError | None = None  # it may come with results, of the shapes and devices that it spared


def checked_problems(kernel: Kernel, shapes: list[Shape], on_this_machine: bool) -> list[Problem]:
    if kernel.generator:
        with kernel.blamed():
            kernel.generator.define(shapes)
    problems = [Problem(kernel, shape) for shape in shapes]
    temp = tempfile.gettempdir()
    for problem in problems:
        if on_this_machine or kernel.has_reference:
            problem.require_room(memory_bytes(), "this machine's memory")
        problem.require_room(shutil.disk_usage(temp).free, f"the free space in {temp}", with_data_only=True)
    return problems


class _Session:
    def __init__(self, request: Request, emulate: str | None, problems: list[Problem], progress: Progress) -> None:
        self._request, self._problems, self._progress = request, problems, progress
        self._emulate = emulate
        self.outcome = Outcome()
        self.loop = Interruptible()

    async def run(self) -> None:
        request, spec = self._request, self._problems[0].kernel.spec
        with contextlib.ExitStack() as stack:
            folder = stack.enter_context(contextlib.closing(Scratch())).path
            client = ExecutorClient(spec.target, self._emulate, request.address, folder, self._progress.warn)
            stack.callback(client.close)
            workloads = stack.enter_context(contextlib.closing(Workloads(folder, client.forget)))
            first_workload = workloads.prepare(self._problems[0])

            # These load, and the store opens, while the workers start.
            from farm.db import queries
            from farm.db.database import Database
            from farm.db.location import Location
            from farm.db.run_storage import RunStorage
            from farm.tuning.coordinator import Coordinator

            database = stack.enter_context(
                Database(Location.parse(request.db), writable=True, warn=self._progress.warn)
            )
            database.give_up = lambda: self.loop.interrupted
            if request.address:
                self._progress.say(f"joining Ray at {request.address}")
            await first_workload
            cluster_state = await client.next_state()
            options = {key: getattr(request, key) for key in ("trials", "time_s", "device", "address")}
            options["policy"] = request.policy and request.policy.name
            storage = RunStorage(database, spec.name, request.strategy, request.seed, options)
            self._progress.say(f"run {storage.run_id}, seed {request.seed}, stored in {database.location}")
            coordinator = Coordinator(request, self._problems, client, workloads, storage, self._progress)
            outcome = "interrupted"
            try:
                await coordinator.run(cluster_state)
                outcome = "done"
            except asyncio.CancelledError:
                pass
            except FarmError as error:
                self.outcome.error, outcome = (
                    error,
                    "no result" if isinstance(error, NoResultError) else "error",
                )
                database.give_up = lambda: True  # the store may be what failed
            rows = {
                row["id"]: row for row in queries.tasks_with_winners(database, spec.name) if row["time_ms"] is not None
            }
            self.outcome.results = [result_of(rows[task]) for task in coordinator.task_ids if task in rows]
            storage.end(outcome)


def tune(request: Request, show_progress: bool) -> Outcome:
    """Raises `FarmError` for bad input. What goes wrong later is in the outcome, with the results so far."""
    kernel = Kernel(request.spec)
    emulate = emulated_arch(request.device, kernel.spec.target, kernel.device_kind)
    if emulate and kernel.method.objective == "energy":
        raise FarmError(f'{kernel.path}: measure.objective is "energy", but an emulator cannot measure energy')
    problems = checked_problems(kernel, kernel.shapes(request.shape), request.address is None)
    session = _Session(request, emulate, problems, progress := Progress(show_progress))
    for warning in filter(
        None, [*kernel.warnings, caveat(request.policy, kernel.spec.name, kernel.searches_transforms)]
    ):
        progress.warn(warning)
    outcome = session.outcome
    try:
        session.loop.run(session.run)
    except FarmError as error:
        outcome.error = outcome.error or error
    finally:
        progress.close()
    outcome.interrupted = session.loop.interrupted
    return outcome

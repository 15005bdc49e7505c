"""One `farm sweep` from start to end."""

import asyncio
import contextlib
import functools
import time
from collections import defaultdict
from collections.abc import Coroutine, Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from farm.db import sweeps
from farm.db.claim import Claim
from farm.db.database import Database
from farm.db.location import Location
from farm.db.queries import utc
from farm.db.status import beat_of_sweep
from farm.records.errors import FarmError
from farm.search.policy.loading import load_policy
from farm.sweep import retraining
from farm.sweep.config import SweepConfig, load_sweep
from farm.sweep.context import SweepContext
from farm.sweep.run import SweepRun
from farm.sweep.spending import spending
from farm.sweep.summary import (
    INTERRUPTED,
    REGRESSION,
    open_regression,
    outcome_in,
    result_of_sweep,
    summary_path,
    write_summary,
)
from farm.sweep.trees import TreeRun, time_for_trees
from farm.text.formatting import counted
from farm.tuning.heartbeat import Heartbeat, snapshot
from farm.tuning.interruptible import Interruptible
from farm.tuning.options import ResourceOptions, SearchOptions, random_seed
from farm.tuning.predictor_training import train_predictors
from farm.tuning.progress import Progress
from farm.tuning.scheduler import Scheduler
from farm.workers.executors import OpenExecutor

_BEAT_S = 2.0
_CLOSING_S = 1.5  # to stop the workers and store the outcome
_CARRY_ON_S = 30.0  # however late a sweep was killed, it gets this long to finish its tasks
_PREDICTORS_SHARE, _PREDICTORS_S = 0.02, 600.0  # of the time, at most, to retrain them
_LEAST_OVERTIME_S = 120.0
_GRACE_S = 60.0  # for which the outcome waits for a store that is away


class AlreadyRunningError(FarmError):
    """Another sweep of the same file is using the store."""


class _Session:
    def __init__(
        self,
        config: SweepConfig,
        address: str | None,
        database: Database,
        began: float,
        progress: Progress,
        is_nightly: bool = False,
    ):
        self._began, self._loop, time_s = began, Interruptible(), config.time_s
        policy = load_policy(config.policy_path) if config.policy_path and config.policy_path.exists() else None
        self.claim = Claim(database, config.keys)
        self._end = began + time_s
        database.is_unattended = True
        database.give_up = lambda: self._loop.interrupted or time.monotonic() > self._end + _GRACE_S
        self._hold(config, database)
        storage = sweeps.SweepStorage(database, config.keys, config.path.name)
        storage.forget_stale(config.versions)
        self._end = began + (left_s := max(time_s - storage.spent_before_s, min(time_s, _CARRY_ON_S)))
        self._training_s = retraining.time_for_it(left_s) if config.policy_path else 0
        self._predictors_s = min(_PREDICTORS_SHARE * left_s, _PREDICTORS_S) if is_nightly else 0
        self._trees_end = self._end - self._predictors_s - self._training_s - min(_CLOSING_S, left_s / 20)
        self._trees_s = time_for_trees(config, left_s)
        deadline = self._trees_end - self._trees_s
        if not is_nightly:  # a model cannot use a range's winners before their checks, so those may run over
            self._trees_end += max(time_s, _LEAST_OVERTIME_S)
        options = SearchOptions(config.strategy, random_seed(), policy, config.trials)
        self._context = SweepContext(config, address, options, database, storage, progress, deadline)
        self._run: SweepRun | None = None
        self._policy: dict[str, Any] | None = None
        self._predictors: list[dict[str, Any]] = []
        self._trees: list[dict[str, Any]] = []
        carried = f", carried on after {storage.spent_before_s:.0f} s" * bool(storage.spent_before_s)
        progress.say(f"sweep {storage.id}{carried}: {left_s:.0f} s, stored in {database.location}")

    def run(self, db: str | None, open_executor: OpenExecutor) -> tuple[str, FarmError | None]:
        """The outcome, and the error if that is one."""
        context, config = self._context, self._context.config
        for path, message in config.broken.items():
            context.problem(f"broken {path}", path, message)
        for warning in config.warnings:
            context.progress.warn(warning)
        beat = functools.partial(beat_of_sweep, context.storage.id)
        heartbeat = Heartbeat(context.database.location, self._progress, beat)
        try:
            self._loop.run(lambda: self._tune(open_executor))
            if self._predictors_s and not self._loop.interrupted:
                self._retrain_predictors()
            if config.policy_path and not self._loop.interrupted:
                # The rest goes on importing, scoring and writing.
                time_s = max(min(self._end - time.monotonic(), 2 * self._training_s) * 0.7, 0.2)
                self._policy = retraining.retrain(
                    config.policy_path, context.options.policy, db, time_s, context.progress
                )
        except KeyboardInterrupt:
            return "interrupted", None
        except AlreadyRunningError:
            raise
        except FarmError as error:
            return "error", error
        finally:
            heartbeat.close()
            context.progress.close()
        return "interrupted" if self._loop.interrupted else "done", None

    def summarize(self, outcome: str, error: FarmError | None) -> dict[str, Any]:
        """Store the state that the sweep is in, and return it."""
        context, storage = self._context, self._context.storage
        results = list(map(result_of_sweep, rows := sweeps.results(context.database, [storage.id])))
        problems = [*context.problems.values(), *([{"spec": None, "message": str(error)}] if error else [])]
        status = {"running": None, "interrupted": INTERRUPTED, "error": 2}.get(outcome, int(bool(problems)))
        status = REGRESSION if status in (0, 1, 2) and any(each.verdict == "regression" for each in results) else status
        state: dict[str, Any] = {
            "outcome": outcome,
            "exit_status": status,
            **self._state(),
            "problems": problems,
            "policy": self._policy,
        }
        storage.note(**state, progress=self._progress() | {"error": error and str(error)})
        times = {"started_at": storage.started_at, "written_at": datetime.now(UTC)}
        head = {"sweep": storage.id, **{key: value.isoformat(timespec="seconds") for key, value in times.items()}}
        still_open = [
            row for row in sweeps.open_regressions(context.database) if row["kernel"] in context.config.versions
        ]
        found = {"results": results, "open_regressions": list(map(open_regression, still_open))}
        spent = spending(state["devices"], rows, storage.trials_by_kernel())
        return head | state | found | spent | {"predictors": self._predictors, "trees": self._trees}

    def _retrain_predictors(self) -> None:
        context, kernels = self._context, self._context.config.versions
        deadline = max(time.monotonic() + self._predictors_s, self._end - self._training_s - _CLOSING_S)
        try:
            self._predictors = train_predictors(context.database, kernels, deadline, sweep_id=context.storage.id)
        except Exception as error:  # whatever it is, the sweep's findings must still come out
            context.progress.warn(f"the predictors were not retrained: {error!r}")

    @property
    def _spent_s(self) -> float:
        return self._context.storage.spent_before_s + time.monotonic() - self._began

    def _state(self) -> dict[str, Any]:
        context = self._context
        return {"spent_s": self._spent_s, "devices": context.whole_use(), "problems": list(context.problems.values())}

    def _progress(self) -> dict[str, Any]:
        """For `farm status`."""
        spent_s, left_s = self._spent_s, max(self._end - time.monotonic(), 0)
        tasks = sum(list(self._run.planned.values())) if self._run else 0
        own = {"tasks": tasks or None, "progress": spent_s / (spent_s + left_s), "left_s": left_s}
        return snapshot(self._context.progress, self._context.use) | own

    def _hold(self, config: SweepConfig, database: Database) -> None:
        if not self.claim.hold():
            other = sweeps.running(database, config.keys)
            who = other and f": sweep {other['id']}, begun on {other['host']} at {utc(other['started_at']):%F %T} UTC"
            raise AlreadyRunningError(
                f"a sweep of {config.path} is already running on the store {database.location}{who or ''}"
            )

    async def _tune(self, open_executor: OpenExecutor) -> None:
        context = self._context
        self._run = run = SweepRun(context, open_executor)
        await self._watch([Scheduler(run, problems).run() for problems in context.config.problems.values()])
        if self._trees_s:
            trees, tuned_on = TreeRun(context, open_executor, self._trees_end), defaultdict[str, set[str]](set)
            for target, device_type in run.planned:
                tuned_on[target].add(device_type)
            self._trees = trees.trees
            await self._watch([trees.fit(*each) for each in tuned_on.items()])

    async def _watch(self, work: Sequence[Coroutine[Any, Any, None]]) -> None:
        """Run it, and meanwhile keep the claim and store the sweep's state."""
        context = self._context
        running = tasks = set(map(asyncio.create_task, work))
        try:
            while running:
                done, running = await asyncio.wait(running, timeout=_BEAT_S, return_when=asyncio.FIRST_EXCEPTION)
                for task in done:
                    task.result()
                self._hold(context.config, context.database)
                context.storage.note(**(state := self._state()))
                trials = sum(use["trials"] for use in state["devices"].values())
                context.progress.status(
                    f"  {counted(trials, 'trial')}; {max(self._end - time.monotonic(), 0):.0f} s left"
                )
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)


def run_config(config: SweepConfig, address: str | None, db: str | None, began: float) -> None:
    """For a caller that reads the winners from the store. An operator that gives no result is only warned of."""
    progress = Progress(shown=True)
    with Database(Location.parse(db), writable=True, warn=progress.warn) as database:
        session = _Session(config, address, database, began, progress)
        with contextlib.closing(session.claim):
            outcome, error = session.run(db, config.resources.executor_at(address))
            session.summarize(outcome, error)
    if error is not None or outcome == "interrupted":
        raise error or KeyboardInterrupt


def sweep(
    path: Path,
    address: str | None,
    db: str | None,
    summary_to: Path | None,
    force: bool,
    began: float,
    open_executor: OpenExecutor | None = None,
    resources: ResourceOptions | None = None,
) -> dict[str, Any]:
    """Returns the summary. `began` is when its time began to count. An error is raised once the summary has it."""
    target, progress = summary_path(summary_to, path, force, Location.parse(db)), Progress(shown=True)
    summary: dict[str, Any] = {"sweep": None, "started_at": None, "spent_s": 0, "devices": {}, "policy": None}
    summary |= {"results": [], "open_regressions": [], "predictors": [], "trees": [], **spending({}, [], {})}
    try:
        config = load_sweep(path, on_this_machine=address is None)
        config.resources = resources.over(config.resources) if resources else config.resources
        with Database(Location.parse(db), writable=True, warn=progress.warn) as database:
            session = _Session(config, address, database, began, progress, is_nightly=True)
            with contextlib.closing(session.claim):
                write_summary(target, summary := session.summarize("running", None))
                outcome, error = session.run(db, open_executor or config.resources.executor_at(address))
                summary = session.summarize(outcome, error)
                if error is not None and summary["exit_status"] != REGRESSION:
                    raise error
    except AlreadyRunningError:
        raise  # the summary is the other's
    except FarmError as error:
        if summary["sweep"] is None and outcome_in(target) == "running":
            raise  # it may be another's
        if summary.get("outcome") != "error":
            summary |= {"outcome": "error", "exit_status": 2, "problems": [{"spec": None, "message": str(error)}]}
        with contextlib.suppress(FarmError):
            write_summary(target, summary | {"written_at": datetime.now(UTC).isoformat(timespec="seconds")})
        raise
    try:
        write_summary(target, summary)
    except FarmError as error:  # the exit status must still tell of a regression
        progress.warn(str(error))
    return summary

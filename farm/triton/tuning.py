"""Tunes each new call of an autotuned kernel while its script waits, and gives the script the winner."""

import atexit
import dataclasses
import functools
import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from farm.db import forgetting, queries
from farm.db.database import Database
from farm.db.location import Location
from farm.db.queries import Row
from farm.records.candidate import Candidate, Shape
from farm.records.digest import digest
from farm.records.errors import FarmError, NoResultError
from farm.records.task import revision_of
from farm.results.result import Result, result_of
from farm.runtime.autotuner import Choice, add_chooser, device_name
from farm.runtime.triton_exports import choice_of
from farm.targets.selection import emulated_arch
from farm.targets.triton import TARGET, toolchain
from farm.text.formatting import note
from farm.triton import emulation
from farm.triton.call import Call
from farm.triton.problem import CallProblem, space_key, version_of
from farm.triton.script import run_script
from farm.tuning import session
from farm.tuning.options import SearchOptions
from farm.workers.executors.kept import KeptExecutor


@dataclass(frozen=True)
class ScriptOptions:
    """How a script's kernels are tuned. A budget that is given here takes the place of a kernel's own."""

    trials: int | None = None
    time: str | None = None
    strategy: str = "auto"
    seed: int | None = None
    policy: str | os.PathLike[str] | None = None
    transforms: bool = False
    where: session.TuneOptions = field(default_factory=session.TuneOptions)


class ScriptTuner:
    """A chooser for `farm.runtime.autotuner`. `results` has the winners so far."""

    def __init__(self, options: ScriptOptions) -> None:
        self._options, self.results = options, list[Result]()
        self._location = Location.parse(options.where.db)  # the script may change its folder
        self._chosen: dict[str, Choice | None] = {}
        self._executor = KeptExecutor(options.where.resources.executor_at(options.where.address))
        atexit.register(self._executor.shut_down)

    def __call__(self, autotuner: Any, shape: Shape, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Choice | None:
        if (key := digest(id(autotuner), shape)) not in self._chosen:
            call = Call(autotuner, shape, args, kwargs)
            self._chosen[key] = self._choice(call, args, kwargs)
        return self._chosen[key]

    def _choice(self, call: Call, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Choice | None:
        with Database(self._location, writable=False) as database:
            row = self._finished(database, call)
        if row is None:
            problem, name = CallProblem(call, self._options.transforms), call.function.__name__
            if reason := problem.obstacle():
                outcome = "is left to Triton's own tuning" if call.listed else "runs its first config, unchecked"
                note(f"warning: {name} {outcome}: {reason}")
                return None if call.listed else Choice(call.config_of(problem.settle_default()))
            row = self._tuned(call, problem)
        with Database(self._location, writable=False) as database:
            row, files = queries.winner_with_files(database, row["kernel"], row["id"])
        return choice_of(call.autotuner, row["config"], files, args, kwargs)

    def _tasks(self, database: Database, call: Call) -> list[Row]:
        """The latest last."""
        rows = queries.tasks_with_winners(database, call.function.__name__)
        wanted = (version_of(call), call.shape)
        own = (row for row in rows if revision_of(row["key"]).startswith(call.revision))
        return sorted(
            (row for row in own if (row["version"], row["shape"]) == wanted), key=lambda row: row["last_run_id"]
        )

    def _finished(self, database: Database, call: Call) -> Row | None:
        """The task, if a search of this very space has run to its end here, and no further one is asked for."""
        options, arch = self._options, emulated_arch(self._options.where.device, TARGET)
        if options.trials or options.time or options.where.address or not (rows := self._tasks(database, call)):
            return None
        devices = [each for each in TARGET.runner(arch).devices(arch) if each.name == device_name()]
        here = {(each.name, each.driver, toolchain.identify()) for each in devices}
        for row in reversed(rows):
            if (row["device"], row["driver"], row["toolchain"]) in here and row["purpose"] == "confirm":
                run = forgetting.run_row(database, row["last_run_id"])
                if run and run["outcome"] == "done" and row["spec"]["space_key"] == space_key(call, options.transforms):
                    self.results.append(result_of(row))
                    return row
        return None

    def _tuned(self, call: Call, problem: CallProblem) -> Row:
        options, own = self._options, call.autotuner
        has_budget = options.trials or options.time
        trials, time = (
            (options.trials, options.time) if has_budget else (getattr(own, "trials", None), getattr(own, "time", None))
        )
        search = SearchOptions.of(trials, time, options.strategy, options.seed, options.policy)
        where = dataclasses.replace(options.where, db=self._location, open_executor=self._executor)
        problem.settle_default()
        self._learn_unfit(call, problem)
        while True:
            outcome = session.tune_problems([problem], search, where)
            # The default may not suit another device of a cluster. There the next config becomes the reference.
            if (
                outcome.interrupted
                or not isinstance(outcome.error, NoResultError)
                or not self._learn_unfit(call, problem)
            ):
                break
        self.results += outcome.results
        if outcome.interrupted:
            raise KeyboardInterrupt
        if outcome.error and not (isinstance(outcome.error, NoResultError) and outcome.results):
            raise outcome.error
        ours = min(outcome.results, key=lambda result: result.device != device_name())
        with Database(self._location, writable=False) as database:
            return [row for row in self._tasks(database, call) if row["time_ms"] and result_of(row) == ours][-1]

    def _learn_unfit(self, call: Call, problem: CallProblem) -> bool:
        """Whether the store has any that the problem did not know of."""
        before = sum(map(len, problem.unfit.values()))
        with Database(self._location, writable=False) as database:
            for row in self._tasks(database, call):
                trials = queries.outcomes(database, row["id"])
                unfit = (
                    each for each in trials if each.status in ("compile_error", "launch_error") and not each.transforms
                )
                problem.unfit[row["device"]].update(Candidate.of(each.config) for each in unfit)
        return sum(map(len, problem.unfit.values())) > before


@functools.cache
def default_tuner() -> ScriptTuner:
    """For `farm.autotune` in a program that the farm did not start."""
    where = session.TuneOptions(device=device_name())
    return ScriptTuner(ScriptOptions(where=where))


def tune_script(path: Path, arguments: Sequence[str], options: ScriptOptions) -> tuple[session.TuneOutcome, int]:
    """The winners of all of its calls, and its exit status."""
    SearchOptions.of(options.trials, options.time, options.strategy, options.seed, options.policy)  # refuses bad ones
    if arch := emulated_arch(options.where.device, TARGET):
        emulation.activate(arch)
    add_chooser(tuner := ScriptTuner(options), rank=1)
    outcome, status = session.TuneOutcome(tuner.results), 0
    try:
        status = run_script(path, arguments)
    except KeyboardInterrupt:
        outcome.interrupted = True
    except FarmError as error:
        outcome.error = error
    return outcome, status

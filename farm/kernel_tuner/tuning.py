"""One `tune_kernel` from start to end."""

import numbers
import sys
import time
from collections.abc import Callable, Mapping
from datetime import UTC, datetime
from typing import Any

from farm.kernel_tuner.cache import CacheFile
from farm.kernel_tuner.calls import Caller, open_caller
from farm.kernel_tuner.comparison import Answer
from farm.kernel_tuner.errors import ArgumentError, KernelError
from farm.kernel_tuner.parameters import Parameters
from farm.kernel_tuner.results import TIMINGS, Row, line_of, objective_of, result_of, stored_trials
from farm.kernel_tuner.roles import Roles
from farm.kernel_tuner.script import Script
from farm.kernel_tuner.search import ScriptSearch
from farm.records.candidate import Candidate
from farm.records.errors import NoResultError
from farm.spec.problem import Problem
from farm.text.formatting import counted, note
from farm.tuning import session

USUAL_ATOL = 1e-6


def _require_supported(given: Mapping[str, Any]) -> None:
    if given["observers"]:
        raise ArgumentError('observers: kernels run in other processes; for energy, use a spec\'s objective = "energy"')
    if given["simulation_mode"]:
        raise ArgumentError("simulation_mode: the farm does not replay a cache; `farm import` reads one")
    if not isinstance(given["iterations"], numbers.Integral) or given["iterations"] < 1:
        raise ArgumentError(f"iterations: it must be a whole number of at least 1, not {given['iterations']!r}")
    if given["verify"] is not None and not callable(given["verify"]):
        raise ArgumentError("verify: it must be a function")


def _answer(script: Script) -> Answer:
    given, arguments = script.given, script.arguments
    atol = USUAL_ATOL if given["atol"] is None else given["atol"]
    if not isinstance(atol, numbers.Real) or not float(atol) >= 0:
        raise ArgumentError(f"atol: it must be a number of at least 0, not {atol!r}")
    entries = arguments.answers(given["answer"])
    answer = Answer(entries, float(atol), given["verify"], arguments.buffers, arguments.count)
    for buffer in answer.checked if entries and not answer.verify else ():
        entry = entries[buffer.index] if entries else None
        if entry is not None and (entry.size, entry.dtype) != (buffer.as_given(buffer.data).size, buffer.dtype):
            raise ArgumentError(
                f"answer[{buffer.index}]: it is {entry.dtype}{list(entry.shape)}, but the argument is "
                f"{buffer.dtype}{list(buffer.shape)}; convert it, or give `verify`"
            )
    return answer


class _Tuning:
    def __init__(self, script: Script, answer: Answer, caller: Caller, objective: tuple[str, bool]) -> None:
        self._script, self._caller, self._given, self._objective = script, caller, script.given, objective
        self._iterations, self._device = int(script.given["iterations"]), caller.device_type.device
        atol = None if answer.atol == USUAL_ATOL else answer.atol
        self._kernel = Roles(script, caller, answer).kernel(self._iterations, atol, not self._given["cache"])
        self._has_answer = bool(answer.checked)
        self._trials: dict[Candidate, Row] = {}
        self._wanted: int | None = None
        self._checked: list[Candidate] = []

    def _stored(self) -> dict[Candidate, Row]:
        return stored_trials(self._kernel, self._caller.device_type, self._caller.space, self._iterations)

    def search(self, search: ScriptSearch) -> None:
        given, self._wanted, known = self._given, search.evaluations(self._caller.space), self._stored()
        trials = self._wanted and max(self._wanted - len(known), 0)
        shows_progress = not given["quiet"] and bool(given["verbose"] or given["log"] or sys.stderr.isatty())
        options = session.TuneOptions(device=self._device.name, show_progress=shows_progress)
        outcome = session.tune(self._kernel, search.options(trials), options)
        if outcome.interrupted:
            raise KeyboardInterrupt
        if outcome.error:
            raise KernelError(str(outcome.error)) if isinstance(outcome.error, NoResultError) else outcome.error
        self._trials = self._stored()
        if not (known and given["cache"]):  # or else it may have been checked on other data
            self._checked = [Candidate.of(each.config) for each in outcome.results]
        if search.is_exhaustive:
            misfit = {"status": "compile_error", "error": "the device cannot launch it", "conditions": {}}
            misfit |= {"evidence": self._device.evidence, "created_at": str(datetime.now(UTC))}
            configs = sorted(self._caller.space, key=self._script.parameters.position)
            self._trials = {each: self._trials.get(each, misfit) for each in map(Candidate.of, configs)}

    def _result(self, candidate: Candidate) -> Row:
        params, trial = self._script.parameters.of(candidate.config), self._trials[candidate]
        if self._has_answer and trial["error"] and "data_set" not in trial["conditions"]:  # the answer was the judge
            trial = {**trial, "error": trial["error"].removesuffix("; the default config is the reference")}
        return result_of(trial, params, self._iterations, self._given["metrics"] or {})

    def results(self) -> tuple[list[Row], Row]:
        """With the best of them that passes every data set."""
        (name, is_higher), results = self._objective, {each: self._result(each) for each in self._trials}
        sound = [each for each, result in results.items() if "__error__" not in result]
        sound.sort(key=lambda each: each not in self._checked)
        for best in sorted(sound, key=lambda each: results[each][name], reverse=is_higher):
            if best in self._checked or not (failure := self._caller.rejection(Problem(self._kernel, {}), best.config)):
                break
            self._trials[best] |= {"status": failure.status, "error": failure.error}
            results[best] = self._result(best)
        else:
            raise KernelError(f"{self._script.kernel_name}: Kernel result verification failed for every config")
        listed = list(results)[: self._wanted]
        return [results[each] for each in (listed if best in listed else [*listed[:-1], best])], results[best]

    def environment(self) -> dict[str, Any]:
        device, given = self._device, self._given
        env = {"device_name": device.name, "driver_version": device.driver, "device_properties": dict(device.limits)}
        env |= {"compute_capability": device.arch.removeprefix("sm_")} if self._kernel.spec.target == "cuda" else {}
        return env | {
            "compiler": self._caller.device_type.toolchain,
            "compiler_options": given["compiler_options"],
            "iterations": self._iterations,
            "evidence": device.evidence,
        }


def _cache(script: Script, device_name: str, objective: str) -> CacheFile:
    size = script.geometry.problem_size
    header = {"device_name": device_name, "kernel_name": script.kernel_name, "objective": objective}
    header |= {"problem_size": "callable" if callable(size) else size, "tune_params_keys": script.parameters.names}
    return CacheFile(script.given["cache"], header | {"tune_params": script.parameters.values()})


def _warn_of_wrong(results: list[Row], answer: Answer, warn: Callable[[str], None]) -> None:
    """Kernel Tuner would have raised, or with no answer would not have noticed."""
    if wrong := [each["error"] for each in results if "__error__" in each and each["error"].startswith("wrong_result")]:
        hint = "" if answer.checked else " If configs are meant to differ, give `verify` to say what is right."
        warn(f"warning: {counted(len(wrong), 'config')} gave wrong results, and cannot win; {wrong[0]}.{hint}")


def tune(given: Mapping[str, Any]) -> tuple[list[Row], dict[str, Any]]:
    began = time.monotonic()
    _require_supported(given)
    script = Script(given, Parameters(given["tune_params"]))
    search = ScriptSearch(given["strategy"], given["strategy_options"], given["seed"])
    objective, answer = objective_of(given), _answer(script)
    if not given["quiet"]:
        search.explain(objective[0], note)
    with open_caller(script) as caller:
        name = caller.device_type.device.name
        cache = _cache(script, name, objective[0]) if given["cache"] else None
        if not given["quiet"]:
            print(f"Using: {name}", flush=True)
        (tuning := _Tuning(script, answer, caller, objective)).search(search)
        results, best = tuning.results()
    if cache:
        cache.write(results)
    _warn_of_wrong(results, answer, note)
    if not given["quiet"]:
        keys = [*script.parameters.names, "time", *(given["metrics"] or ())]
        print(*(line_of(each, keys) for each in results if given["verbose"] or "time" in each), sep="\n")
        print(f"\nBEST PERFORMING CONFIGURATION FOR OBJECTIVE {objective[0]}:\n{line_of(best, keys)}")
    totals = {f"total_{key}": sum(each[key] for each in results) for key in TIMINGS}
    overhead_ms = max(1000 * (time.monotonic() - began) - sum(totals.values()), 0.0)
    return results, {**tuning.environment(), "best_config": best, **totals, "overhead_time": overhead_ms}

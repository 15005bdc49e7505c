"""Checks builds on the data sets, and decides which of the sets count.

A data set that no candidate passes may hold what the kernel was never meant for, so it counts only once one has passed
it, together with all that count already. The default is asked first. Some candidate therefore passes all that count.
"""

import dataclasses
import math
from collections.abc import Awaitable, Callable, Mapping
from typing import Any

from farm.records.candidate import Candidate
from farm.records.data_sets import DATA_SETS, USUAL, Coverage
from farm.records.job import Build
from farm.records.measurement import Measurement
from farm.text.formatting import gist
from farm.tuning.measurer import Measurer

# A kernel may take an integer for a count. So at first a call gets only so many times what a whole trial took.
_TIMEOUT, _LEAST_TIMEOUT_S = 20, 1.0
_NONE_PASSES = "no config that was tried passes it"


@dataclasses.dataclass
class _Checked:
    build: Build
    limit_s: float
    results: Mapping[str, Measurement] = dataclasses.field(default_factory=dict)

    def failed(self) -> list[str]:
        return [name for name in DATA_SETS if name in self.results and self.results[name].status != "ok"]


class Verifier:
    """`default` gives the default's candidate and build, or None if it does not work on the usual data."""

    def __init__(self, measurer: Measurer, default: Callable[[], Awaitable[tuple[Candidate, Build] | None]]) -> None:
        self._measurer, self._default = measurer, default
        self._checked: dict[str, _Checked] = {}  # by machine code
        self._remembered: dict[str, Coverage] = {}
        self._witnesses: dict[str, Candidate] = {}  # for each set that counts, a candidate that passes it
        self._unusable: dict[str, str | None] = {}  # the reason, or None for a set that the args' ranges rule out
        self._jittered: set[str] = set()
        self.full_check_s = 0.0  # for which the latest check on all data sets held a device
        self._needs_spares = False
        self._facts: dict[str, Mapping[str, Any]] = {}  # of each set's expected outputs

    def remember(self, candidate: Candidate, code: str, coverage: Coverage) -> None:
        """Take over an earlier run's checks, unless they leave a doubt that a new candidate could settle."""
        if _NONE_PASSES not in coverage.set_aside.values():
            self._remembered[code] = coverage
            self._witnesses |= {name: candidate for name in coverage.passed if name in DATA_SETS}

    async def check(self, candidate: Candidate, build: Build, trial_s: float) -> None:
        """Afterwards `rejection` has the verdict, which may have changed for builds that were checked earlier."""
        if self.has_checked(build.code):
            return
        limit_s = max(_LEAST_TIMEOUT_S, _TIMEOUT * trial_s)
        checked = await self._run(build, limit_s)
        is_open = checked.failed() and self._first_failure(checked) is None
        if is_open and (default := await self._default()) and default[1].code != build.code:
            await self.check(*default, trial_s)
        passed = checked.results.keys() - checked.failed()
        if self._first_failure(checked) is None:
            self._witnesses = dict.fromkeys(passed, candidate) | self._witnesses
        self._checked[build.code] = checked
        for other in self._checked.values():
            failure = self._first_failure(other)
            if failure and other.results[failure].status == "timeout" and other.limit_s < math.inf:
                other.results, other.limit_s = (
                    (await self._run(other.build, math.inf, only_counting=True)).results,
                    math.inf,
                )

    def has_checked(self, code: str) -> bool:
        return code in self._checked or code in self._remembered

    def rejection(self, code: str) -> Measurement | None:
        if (checked := self._checked.get(code)) is None or (name := self._first_failure(checked)) is None:
            return None
        failure, data_set = checked.results[name], DATA_SETS[name]
        error = f"on {data_set.description}: {failure.error}"
        if not data_set.varies:
            hint = "keeps something between calls, or has a race" if name == USUAL else "reads outside a buffer"
            error = f"it {hint}: {error}"
        conditions: dict[str, object] = {"data_set": name}
        if not data_set.is_required:
            conditions["passed_by"] = self._witnesses[name].config
        rejection = self._measurer.judged(
            Measurement(failure.status, error=error, conditions=conditions), checked.build
        )
        ranges = failure.conditions.get("ranges") or "no `range`"
        remedy = f"; {ranges} would rule out such data" if data_set.varies else ""
        return dataclasses.replace(rejection, error=f"{rejection.error}{remedy}")

    def has_doubts(self, code: str) -> bool:
        """Whether it fails a set that another candidate might still pass."""
        return code in self._checked and bool(self._checked[code].failed())

    def coverage(self, code: str) -> Coverage:
        if code in self._remembered:
            return self._remembered[code]
        checked = self._checked[code]
        reasons = {name: why for name, why in self._unusable.items() if why}
        passed = tuple(name for name in DATA_SETS if name == USUAL or name in checked.results.keys() - checked.failed())
        return Coverage(passed, reasons | dict.fromkeys(checked.failed(), _NONE_PASSES))

    def failures(self, code: str) -> dict[str, str]:
        """What went wrong, by data set."""
        checked = self._checked.get(code)
        return {name: gist(checked.results[name].error or "") for name in checked.failed()} if checked else {}

    def zero_outputs(self) -> list[str]:
        """Those that are expected to be all zeros on every data set."""
        found = [set(facts["all_zero"]) for facts in self._facts.values()]
        return sorted(set.intersection(*found)) if found else []

    async def constant_outputs(self, default: Build, trial_s: float) -> list[str]:
        """Those that the default, as the reference, gives alike on every data set."""
        if not self._facts:
            await self._run(default, max(_LEAST_TIMEOUT_S, _TIMEOUT * trial_s))
        found = [set(facts["checksums"].items()) for facts in self._facts.values()]
        return sorted(name for name, _ in set.intersection(*found)) if found[1:] else []

    def _counting(self) -> set[str]:
        return {name for name, each in DATA_SETS.items() if each.is_required} | self._witnesses.keys()

    def _first_failure(self, checked: _Checked) -> str | None:
        counting = self._counting()
        return next((name for name in checked.failed() if name in counting), None)

    async def _run(self, build: Build, limit_s: float, only_counting: bool = False) -> _Checked:
        """After a mismatch all is run again, with more allowed on that set: the order of the calls may matter."""
        while True:
            counting = self._counting()
            names = [
                name
                for name in self._measurer.data_sets
                if name not in self._unusable
                and (self._needs_spares or not DATA_SETS[name].is_spare)
                and (name in counting or not only_counting)
            ]
            decisive = {name for name in counting if name in self._jittered or not DATA_SETS[name].varies}
            earlier_s = self._measurer.checking_s
            results = await self._measurer.verify(build, names, set(self._jittered), decisive, limit_s) if names else {}
            if results.keys() >= set(names) and not only_counting:
                self.full_check_s = self._measurer.checking_s - earlier_s
            for name, each in list(results.items()):
                if each.conditions.get("no_reference"):
                    self._unusable[name] = each.error and gist(each.error)
                    del results[name]
                elif "all_zero" in each.conditions and (DATA_SETS[name].varies or name == USUAL):
                    self._facts[name] = each.conditions
            checked = _Checked(build, limit_s, results)
            near = [
                name
                for name in checked.failed()
                if DATA_SETS[name].varies and results[name].conditions.get("is_mismatch")
            ]
            near = [name for name in near if name not in self._jittered]
            if any(name in counting and name not in near for name in checked.failed()):
                checked.results = {name: each for name, each in results.items() if name not in near}
                return checked
            if near:  # each costs several runs of the reference, and one that counts may settle it
                self._jittered.update([name for name in near if name in counting][:1] or near)
            elif self.zero_outputs() and not self._needs_spares:
                self._needs_spares = True
            else:
                return checked

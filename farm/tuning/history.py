"""What is known of one task's candidates. It is rebuilt from the store at the start of each run."""

import math
from collections import Counter

from farm.records import timing
from farm.records.candidate import Candidate, assignments
from farm.records.gpu_errors import tells_of_machine_fault
from farm.records.job import Build
from farm.records.measurement import Measurement, Purpose, Trial
from farm.records.table import UNSOUND
from farm.search.space import Space
from farm.spec.kernel import Kernel

# The most finalists, and how far behind the leader one may be, since the machine drifts during a search.
# A quick kernel's first trial is over within one slow spell, and it costs little to time again.
_FIELD = (16, 0.10)
_QUICK_FIELD = (32, 0.25)
_QUICK_MS = 2.0
_STANDARD_ERRORS = 3


class TrialHistory:
    """One task's trials, by candidate and by machine code."""

    def __init__(self, kernel: Kernel, space: Space, evidence: str) -> None:
        self._space, self._evidence, self._joint = space, evidence, kernel.searches_transforms
        # The default, if its output is the reference.
        self.judge = None if kernel.has_reference else assignments(Candidate.of(space.default).config)
        self._timeouts = {"timeout_s": kernel.method.timeout_s, "build_timeout_s": kernel.build_timeout_s}
        self.by_candidate: dict[Candidate, Trial] = {}  # the latest trial of each, unless it is a disturbed one
        self.by_code: dict[str, Trial] = {}  # the same for each machine code; a failure is final
        self.leader: Trial | None = None

    def restore(self, stored: list[Trial]) -> list[Trial]:
        """Take in earlier runs' trials. Returns the latest of each candidate, without those to be tried again."""
        # If nothing has ever worked, the fault may have lain in the machine, as with a missing library. And a
        # default that is the reference gets another chance, since nothing can be checked without it.
        has_worked = self.leader is not None or any(trial.measurement.status == "ok" for trial in stored)
        usable = [
            trial
            for trial in stored
            if trial.evidence == self._evidence
            and (self._joint or not trial.candidate.transforms)
            and (trial.measurement.status == "ok" or (has_worked and not self._is_judge(trial.candidate)))
            and self._still_holds(trial)
            and trial.candidate.config in self._space
        ]
        for trial in usable:
            self.add(trial)
        return [self.by_candidate[candidate] for candidate in dict.fromkeys(trial.candidate for trial in usable)]

    def is_new(self, candidate: Candidate) -> bool:
        """Whether it is of this space, and has no trial."""
        fits = candidate.config in self._space and (self._joint or not candidate.transforms)
        return fits and candidate not in self.by_candidate

    def trial(self, candidate: Candidate, purpose: Purpose, measurement: Measurement, build: Build | None) -> Trial:
        code, resources, features = (build.code, build.resources, build.features) if build else (None, {}, None)
        return Trial(candidate, purpose, measurement, code, resources, None, self._evidence, features)

    def _is_judge(self, candidate: Candidate) -> bool:
        return not candidate.transforms and assignments(candidate.config) == self.judge

    def _still_holds(self, trial: Trial) -> bool:
        conditions = trial.measurement.conditions
        if "passed_by" in conditions and conditions["passed_by"] not in self._space:
            return False  # with that config gone, its data set may be one that none passes
        match trial.measurement.status:
            case "timeout":
                return all(conditions.get(key, math.inf) >= limit for key, limit in self._timeouts.items())
            case "wrong_result":
                return conditions.get("reference_config") == self.judge
        return not tells_of_machine_fault(trial.measurement.error or "")

    def add(self, trial: Trial) -> None:
        if _outweighs(self.by_candidate.get(trial.candidate), trial):
            return
        self.by_candidate[trial.candidate] = trial
        if trial.code is not None:
            self._add_code(trial.code, trial)
        # The leader's candidate may have been built anew, as for a call with other sizes, or have failed to build.
        if self.leader is not None and self.leader.candidate == trial.candidate and self.leader.code != trial.code:
            self.leader = min(self._sound(), key=_cost, default=None)

    def _add_code(self, code: str, trial: Trial) -> None:
        earlier = self.by_code.get(code)
        if earlier is not None and (earlier.measurement.status != "ok" or _outweighs(earlier, trial)):
            return
        # Of candidates with one machine code, the first stands for all.
        if (
            earlier is None
            or trial.purpose == "confirm"
            or trial.measurement.status != "ok"
            or _outweighs(trial, earlier)
        ):
            self.by_code[code] = trial
            if self.leader is not None and self.leader.code == trial.code:
                self.leader = min(self._sound(), key=_cost, default=None)
            elif trial.measurement.status == "ok" and (self.leader is None or _cost(trial) < _cost(self.leader)):
                self.leader = trial

    def is_sound(self, trial: Trial | None) -> bool:
        """Whether the trial's candidate is in the space, and neither it nor its machine code has failed."""
        latest = trial and self.by_candidate.get(trial.candidate)
        if latest is None or latest.code is None or latest.measurement.status != "ok":
            return False
        return self.by_code[latest.code].measurement.status == "ok"

    def may_win(self, trial: Trial) -> bool:
        """A trial that was checked against an earlier default's output must first be checked again, as a finalist."""
        return self.is_sound(trial) and trial.measurement.conditions.get("reference_config") == self.judge

    def runner_up(self) -> Trial | None:
        return min(filter(self.may_win, self._sound()), key=_cost, default=None)

    def finalists(self) -> list[Trial]:
        """The candidates that noise could have kept from leading, fastest first."""
        if self._evidence == "estimated":
            return [self.leader] if self.leader else []
        most, drift = _QUICK_FIELD if self.leader and (self.leader.measurement.time_ms or 0) < _QUICK_MS else _FIELD
        ranked = sorted(self._sound(), key=_least_cost)[:most]
        errors = sorted(timing.standard_error(trial.measurement.costs) / _cost(trial) for trial in ranked)
        known = [error for error in errors if error < math.inf]
        margin = max(drift, _STANDARD_ERRORS * math.sqrt(2) * known[len(known) // 2] if known else 0)
        bar = min(map(_cost, ranked), default=0) * (1 + margin)
        return [trial for trial in ranked if _least_cost(trial) <= bar]

    def disturbed(self) -> list[Trial]:
        """Of the sound machine codes that have no clean timing, fastest first."""
        return [trial for trial in self.fastest_first() if trial.measurement.is_disturbed]

    def fastest_first(self) -> list[Trial]:
        return sorted(self._sound(), key=_cost)

    def is_wrong(self, trial: Trial) -> bool:
        """Whether its machine code has failed in a way that no other machine or deadline would mend."""
        latest = self.by_code.get(trial.code or "")
        return latest is not None and latest.measurement.status in UNSOUND

    def failures(self) -> Counter[str]:
        return Counter(
            trial.measurement.status for trial in self.by_candidate.values() if trial.measurement.status != "ok"
        )

    def _sound(self) -> list[Trial]:
        # A source with __TIME__ in it gives one candidate another code with each build. The latest counts.
        current = (trial for trial in self.by_code.values() if self.by_candidate[trial.candidate].code == trial.code)
        return [trial for trial in current if self.is_sound(trial)]


def _outweighs(clean: Trial | None, disturbed: Trial) -> bool:
    """Whether they are a clean and a disturbed timing of one machine code, under one check."""
    if clean is None or clean.code != disturbed.code or not disturbed.measurement.is_disturbed:
        return False
    judges = {trial.measurement.conditions.get("reference_config") for trial in (clean, disturbed)}
    return clean.measurement.status == "ok" and not clean.measurement.is_disturbed and len(judges) == 1


def _cost(trial: Trial) -> float:
    return trial.measurement.cost or math.inf


def _least_cost(trial: Trial) -> float:
    """What it might have cost with the CPU to itself."""
    return _cost(trial) * (1 - float(trial.measurement.conditions.get("interrupted", 0)))

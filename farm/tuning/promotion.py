"""Lets a candidate become the winner only once it has passed the data sets."""

import asyncio
import contextlib
import time
from collections.abc import Callable

from farm.records.candidate import Candidate
from farm.records.errors import FarmError
from farm.records.job import Build
from farm.records.measurement import Measurement, Trial
from farm.records.task import Winner
from farm.tuning.history import TrialHistory
from farm.tuning.incumbent import Incumbent
from farm.tuning.measurer import Measurer
from farm.tuning.progress import TaskProgress
from farm.tuning.verification import Verifier
from farm.tuning.wrong_default import WrongDefault

# Beyond the first second, checking new leaders may take this share of a search. A leader that must wait is often
# overtaken meanwhile, and then needs no check.
_FREE_S, _SHARE = 1.0, 0.04
_FIRST_DATA_S = 2.0
_MOST_WITNESSES = 16


class Promotion:
    """`on_rejection` gets each failing trial that it has stored."""

    def __init__(
        self,
        measurer: Measurer,
        history: TrialHistory,
        incumbent: Incumbent,
        progress: TaskProgress,
        on_rejection: Callable[[Trial], None],
    ) -> None:
        self._measurer, self._history, self._incumbent, self._progress = measurer, history, incumbent, progress
        self._on_rejection = on_rejection
        self.verifier = Verifier(measurer, self._default)
        self._wrong_default = WrongDefault(measurer, history, incumbent, self.verifier, self.build)
        self.builds: dict[Candidate, Build] = {}  # the very ones that are checked, timed again and stored
        self._checked: list[Candidate] = []
        self._challenger: Trial | None = None
        self._making: asyncio.Task[None] | None = None
        self._is_busy = self._has_rejected = False
        if (winner := incumbent.winner) and winner.code and incumbent.coverage:
            self.verifier.remember(winner.candidate, winner.code, incumbent.coverage)

    def prepare(self) -> None:
        """Start making the data sets, unless the stored winner may make that needless."""

        async def make() -> None:
            with contextlib.suppress(FarmError):  # the check that needs them tries again
                await self._measurer.make_data_sets()

        if self._incumbent.winner is None:
            self._making = asyncio.create_task(make())

    async def check_first(self, candidate: Candidate, build: Build, measurement: Measurement) -> None:
        """Before a task's first trial is stored, so that it has a winner from then on. Slow data is not waited for."""
        if self._making and (await asyncio.wait([self._making], timeout=_FIRST_DATA_S))[0]:
            await self.verifier.check(candidate, build, measurement.held_s)

    def consider(self, trial: Trial, build: Build | None) -> None:
        """Of each new search trial."""
        self._wrong_default.note(trial)
        is_best = self._challenger is None or (trial.measurement.cost or 0) < (self._challenger.measurement.cost or 0)
        if build and is_best and self._history.may_win(trial) and self._incumbent.is_beaten_by(trial):
            self._challenger, self.builds[trial.candidate] = trial, build

    async def promote(self) -> None:
        """Check the fastest candidate that would beat the winner, and store it as the winner. Others may search on."""
        if self._is_busy:
            return
        self._is_busy = True
        try:
            await self._wrong_default.examine()
            while (trial := self._next_challenger()) and self._has_time():
                if await self.passes(trial) and self._incumbent.is_beaten_by(trial):
                    self._incumbent.promote(self.winner(trial, self._incumbent.default_trial))
                    self._progress.leads(trial, trial.candidate == self._incumbent.default)
                await self._wrong_default.examine()
        finally:
            self._is_busy = False

    async def screen(self, budget_s: float) -> None:
        """Before a race: check the leader, and as many others as it takes to trust the finalists."""
        while leader := self._history.leader:
            if not await self.passes(leader):
                continue
            deadline = time.monotonic() + budget_s
            for other in self._witnesses():
                if not self._history.is_sound(leader) or not self.verifier.has_doubts(self._code(leader)):
                    break
                await self.passes(other)
                if time.monotonic() > deadline:
                    break
            # Where one was wrong, many are, and a race among them would be wasted.
            finalists = self._history.finalists() if self._has_rejected else []
            if all([await self.passes(each) for each in finalists]) and self._history.is_sound(leader):
                break
        await self._wrong_default.examine()

    async def passes(self, trial: Trial) -> bool:
        """Check it, unless that is done. Whichever candidates that shows to be wrong are stored as failed."""
        if not self._history.is_sound(trial) or (build := await self.build(trial.candidate)) is None:
            return False
        await self.verifier.check(trial.candidate, build, trial.measurement.held_s)
        default = [self._incumbent.default] * (self._incumbent.default in self.builds)
        self._checked = list(dict.fromkeys([*self._checked, trial.candidate]))
        for candidate in dict.fromkeys([*self._checked, *default]):
            rejection = self.verifier.rejection(self.builds[candidate].code)
            if rejection and self._history.is_sound(self._history.by_candidate.get(candidate)):
                self._reject(candidate, rejection, self.builds[candidate])
        return self._history.is_sound(trial)

    async def build(self, candidate: Candidate) -> Build | None:
        """A failure is stored."""
        if candidate not in self.builds:
            if isinstance(built := await self._measurer.build(candidate), Measurement):
                self._reject(candidate, built, None)
                return None
            self.builds.setdefault(candidate, built)
        return self.builds[candidate]

    def winner(self, trial: Trial, default: Trial | None) -> Winner:
        """Of a trial whose candidate `passes`."""
        return Winner(trial, self.builds[trial.candidate], default, self.verifier.coverage(self._code(trial)))

    def report(self, winner: Winner) -> None:
        """Say where the checks were weak."""
        assert winner.coverage is not None
        failures = self.verifier.failures(winner.build.code)
        self._progress.set_aside(winner.coverage.set_aside, failures, self.verifier.zero_outputs())

    def _code(self, trial: Trial) -> str:
        return self.builds[trial.candidate].code

    def _next_challenger(self) -> Trial | None:
        winner, trial = self._incumbent.winner, self._challenger
        if (trial and not self._history.may_win(trial)) or (trial is None and winner is None):
            trial = self._history.runner_up()
        self._challenger = trial if trial and self._incumbent.is_beaten_by(trial) else None
        return self._challenger

    def _has_time(self) -> bool:
        spent_s = max(self._measurer.device_s, self._measurer.core_s)
        return self._incumbent.winner is None or self._measurer.checking_s <= _FREE_S + _SHARE * spent_s

    def _witnesses(self) -> list[Trial]:
        """Candidates that may pass what the leader does not: the fastest with each value, and then the finalists."""
        seen, others = {pair for each in self._checked for pair in each.values}, []
        for trial in self._history.fastest_first():
            if not seen.issuperset(trial.candidate.values):
                seen.update(trial.candidate.values)
                others.append(trial)
        return [*others[:_MOST_WITNESSES], *self._history.finalists()]

    async def _default(self) -> tuple[Candidate, Build] | None:
        default = self._incumbent.default
        build = await self.build(default) if self._incumbent.default_trial else None
        return (default, build) if build else None

    def _reject(self, candidate: Candidate, failure: Measurement, build: Build | None) -> None:
        self._incumbent.commit([trial := self._history.trial(candidate, "confirm", failure, build)])
        self._has_rejected = True
        self._wrong_default.note(trial)
        self._progress.rejected(trial)
        self._on_rejection(trial)

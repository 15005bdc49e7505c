"""Commits one task's trials, and keeps its stored winner true to them at every moment."""

from collections.abc import Sequence

from db.journal import Journal
from farm.tuning.ledger import Ledger
from records.candidate import Candidate
from records.job import Build
from records.measurement import Trial
from records.task import Task, Winner

# A search trial takes a confirmed winner's place, until the next race, only by more than drift explains.
_CLEARLY = 0.9


class Standing:
    def __init__(self, journal: Journal, task: Task, ledger: Ledger, default: Candidate) -> None:
        self._journal, self._ledger, self.default = journal, ledger, default
        self.task_id = journal.open_task(task)
        self._seen = 0
        self.winner: Trial | None = None
        self.displaced: Trial | None = None  # an earlier run's winner that this spec does not allow
        self._crowned: Winner | None = None  # by this run

    def restore(self) -> list[Trial]:
        """What earlier runs found. A winner that the spec no longer allows is removed."""
        known = self.catch_up()
        self.winner = earlier = self._journal.winning_trial(self.task_id)
        self.commit([])
        self.displaced = earlier if self.winner is None else None
        return known

    def catch_up(self) -> list[Trial]:
        """What other runs have stored since the last call."""
        stored, self._seen = self._journal.others_trials(self.task_id, self._seen)
        known = self._ledger.restore(stored)
        self._defend()
        return known

    def _defend(self) -> None:
        """Another farm, with other values in its spec, may have put a slower winner in the place of ours."""
        if self._crowned is None or not self._ledger.may_win(ours := self._crowned.trial):
            return
        theirs = self._journal.winning_trial(self.task_id)
        if theirs is None or (ours.measurement.cost or 0) < _CLEARLY * (theirs.measurement.cost or 0):
            self.crown(self._crowned)

    @property
    def default_trial(self) -> Trial | None:
        trial = self._ledger.by_candidate.get(self.default)
        return trial if self._ledger.is_sound(trial) else None

    def commit(self, trials: Sequence[Trial], build: Build | None = None) -> bool:
        """Store trials. One search trial comes with its `build`; returns whether it is the new winner."""
        for trial in trials:
            self._ledger.add(trial)
        depose = self.winner is not None and not self._ledger.may_win(self.winner)
        if depose:
            self.winner = self._crowned = None
        wins = build is not None and self._ledger.may_win(trials[0]) and self._beats_winner(trials[0])
        winner = Winner(trials[0], build, self.default_trial) if build and wins else None
        if trials or depose:
            self._journal.commit(self.task_id, trials, winner, depose)
        if winner is not None:
            self.winner, self._crowned = winner.trial, winner
        return wins

    def crown(self, winner: Winner) -> None:
        self._journal.commit(self.task_id, [], winner)
        self.winner, self._crowned = winner.trial, winner

    def _beats_winner(self, trial: Trial) -> bool:
        if self.winner is None:
            return True
        if trial.measurement.is_disturbed and not self.winner.measurement.is_disturbed:
            return False
        margin = _CLEARLY if self.winner.purpose == "confirm" else 1
        return (trial.measurement.cost or 0) < margin * (self.winner.measurement.cost or 0)

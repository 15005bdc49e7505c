"""Commits one task's trials, and keeps its stored winner true to them at every moment."""

from collections.abc import Sequence

from farm.db.journal import Journal
from farm.records.candidate import Candidate
from farm.records.data_sets import Coverage
from farm.records.measurement import Trial
from farm.records.task import Task, Winner
from farm.tuning.ledger import Ledger

# A search trial takes a confirmed winner's place, until the next race, only by more than drift explains.
_CLEARLY = 0.9


class Standing:
    def __init__(self, journal: Journal, task: Task, ledger: Ledger, default: Candidate) -> None:
        self._journal, self._ledger, self.default, self._origin = journal, ledger, default, task.origin
        self.task_id = journal.open_task(task)
        self._seen = 0
        self.winner: Trial | None = None
        self.displaced: Trial | None = None  # an earlier run's winner that this spec does not allow
        self.coverage: Coverage | None = None  # of the winner that this run began with
        self._stored: Trial | None = None  # the winner in the store, which may be one that was displaced
        self._crowned: Winner | None = None  # by this run

    def restore(self) -> list[Trial]:
        """What earlier runs found. A winner that the spec no longer allows stays stored until there is another."""
        known = self.catch_up()
        self.winner = self._stored = earlier = self._journal.winning_trial(self.task_id)
        self.coverage = self._journal.coverage(self.task_id)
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

    def commit(self, trials: Sequence[Trial]) -> None:
        """Store trials and, in the same transaction, remove a winner that they show to be wrong."""
        for trial in trials:
            self._ledger.add(trial)
        if self.winner is not None and not self._ledger.may_win(self.winner):
            self.winner = self._crowned = None
        if depose := self._stored is not None and self._ledger.is_wrong(self._stored):
            self._stored = None
        if trials or depose:
            self._journal.commit(self.task_id, trials, depose=depose)

    def crown(self, winner: Winner) -> None:
        self._journal.commit(self.task_id, [], winner, origin=self._origin)
        self.winner = self._stored = winner.trial
        self._crowned = winner

    def withdraw(self) -> None:
        self._journal.commit(self.task_id, [], depose=True)
        self.winner = self._stored = self._crowned = None

    def is_beaten_by(self, trial: Trial) -> bool:
        if self.winner is None:
            return True
        if trial.measurement.is_disturbed and not self.winner.measurement.is_disturbed:
            return False
        margin = _CLEARLY if self.winner.purpose == "confirm" else 1
        return (trial.measurement.cost or 0) < margin * (self.winner.measurement.cost or 0)

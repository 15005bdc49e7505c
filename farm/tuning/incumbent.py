"""Commits one task's trials, and keeps its stored winner true to them at every moment."""

from collections.abc import Callable, Sequence

from farm.db.run_storage import RunStorage
from farm.records.candidate import Candidate
from farm.records.data_sets import Coverage
from farm.records.measurement import Trial
from farm.records.task import Task, Winner
from farm.tuning.group_commit import GroupCommit
from farm.tuning.history import TrialHistory

# A search trial takes a confirmed winner's place, until the next race, only by more than drift explains.
_CLEARLY = 0.9


class Incumbent:
    """The winner of one task so far, as the store has it."""

    def __init__(
        self, storage: RunStorage, task: Task, history: TrialHistory, default: Candidate, commits: GroupCommit
    ) -> None:
        self._commits = commits
        self._storage, self._history, self.default, self._origin = storage, history, default, task.origin
        self.task_id = storage.open_task(task)
        self._seen = 0
        self.winner: Trial | None = None
        self.displaced: Trial | None = None  # an earlier run's winner that this spec does not allow
        self.coverage: Coverage | None = None  # of the winner that this run began with
        self._stored: Trial | None = None  # the winner in the store, which may be one that was displaced
        self._promoted: Winner | None = None  # by this run

    def restore(self) -> list[Trial]:
        """What earlier runs found. A winner that the spec no longer allows stays stored until there is another."""
        known = self.catch_up(with_own=True)  # this run has some if it has lost its cluster and starts again
        self.winner = self._stored = earlier = self._storage.winning_trial(self.task_id)
        self.coverage = self._storage.coverage(self.task_id)
        self.commit([])
        self.displaced = earlier if self.winner is None else None
        return known

    def catch_up(self, with_own: bool = False) -> list[Trial]:
        """What other runs have stored since the last call."""
        stored, self._seen = self._storage.trials_after(self.task_id, self._seen, with_own)
        known = self._history.restore(stored)
        self._defend()
        return known

    def _defend(self) -> None:
        """Another farm, with other values in its spec, may have put a slower winner in the place of ours."""
        if self._promoted is None or not self._history.may_win(ours := self._promoted.trial):
            return
        theirs = self._storage.winning_trial(self.task_id)
        if theirs is None or (ours.measurement.cost or 0) < _CLEARLY * (theirs.measurement.cost or 0):
            self.promote(self._promoted)

    @property
    def default_trial(self) -> Trial | None:
        trial = self._history.by_candidate.get(self.default)
        return trial if self._history.is_sound(trial) else None

    def commit(self, trials: Sequence[Trial]) -> None:
        """Store trials and, in the same transaction, remove a winner that they show to be wrong."""
        if (depose := self._take_in(trials)) or trials:
            self._write(trials, depose=depose)

    def commit_soon(self, trial: Trial, on_commit: Callable[[], None]) -> None:
        """As `commit`, together with other trials, and before anything else that this task writes."""
        if self._take_in([trial]):
            self._write([trial], depose=True)
            on_commit()
        else:
            self._commits.add(self._storage, self.task_id, trial, on_commit)

    def _take_in(self, trials: Sequence[Trial]) -> bool:
        """Returns whether the stored winner must go."""
        for trial in trials:
            self._history.add(trial)
        if self.winner is not None and not self._history.may_win(self.winner):
            self.winner = self._promoted = None
        if depose := self._stored is not None and self._history.is_wrong(self._stored):
            self._stored = None
        return depose

    def _write(self, trials: Sequence[Trial], winner: Winner | None = None, depose: bool = False) -> None:
        self._commits.flush()
        self._storage.commit(self.task_id, trials, winner, depose, self._origin)

    def promote(self, winner: Winner) -> None:
        self._write([], winner)
        self.winner = self._stored = winner.trial
        self._promoted = winner

    def withdraw(self) -> None:
        self._write([], depose=True)
        self.winner = self._stored = self._promoted = None

    def is_beaten_by(self, trial: Trial) -> bool:
        if self.winner is None:
            return True
        if trial.measurement.is_disturbed and not self.winner.measurement.is_disturbed:
            return False
        margin = _CLEARLY if self.winner.purpose == "confirm" else 1
        return (trial.measurement.cost or 0) < margin * (self.winner.measurement.cost or 0)

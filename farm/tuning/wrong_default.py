"""Finds out when a default that is the reference is itself the wrong one."""

from collections.abc import Awaitable, Callable

from farm.records.candidate import Candidate, assignments
from farm.records.data_sets import USUAL
from farm.records.errors import NoResultError
from farm.records.job import Build
from farm.records.measurement import UNTOUCHED, Trial
from farm.tuning.history import TrialHistory
from farm.tuning.incumbent import Incumbent
from farm.tuning.measurer import Measurer
from farm.tuning.verification import Verifier

_MOST_COMPARED = 12  # each with each


class WrongDefault:
    """Notices when other configs agree against a default that is the reference."""

    def __init__(
        self,
        measurer: Measurer,
        history: TrialHistory,
        incumbent: Incumbent,
        verifier: Verifier,
        build: Callable[[Candidate], Awaitable[Build | None]],
    ) -> None:
        self._measurer, self._history, self._incumbent, self._verifier, self._build = (
            measurer,
            history,
            incumbent,
            verifier,
            build,
        )
        self._waiting: list[Trial] = []
        self._compared: list[Trial] = []
        for trial in history.by_candidate.values():
            self.note(trial)

    def note(self, trial: Trial) -> None:
        if self._history.judge is not None and trial.measurement.status == "wrong_result":
            self._waiting.append(trial)

    async def examine(self) -> None:
        """Raises `NoResultError` if the default ignores its inputs or skips outputs, and two others agree on that."""
        if len(self._waiting) + len(self._compared) < 2 or not (default := self._incumbent.default_trial):
            return
        while self._waiting and (build := await self._build(default.candidate)):
            constant = await self._verifier.constant_outputs(build, default.measurement.held_s)
            trial = self._waiting.pop()
            differing = [name for name in constant if f" {name}[" in f" {trial.measurement.error}"]
            is_incomplete = UNTOUCHED in (trial.measurement.error or "")
            if not (differing or is_incomplete) or len(self._compared) == _MOST_COMPARED:
                continue
            for other in self._compared:
                if other.candidate.values != trial.candidate.values and await self._agree(trial, other):
                    self._incumbent.withdraw()
                    raise self._error(differing[0] if differing else None, other, trial)
            self._compared.append(trial)

    async def _agree(self, trial: Trial, other: Trial) -> bool:
        """On the data on which the first differs from the default."""
        ours, theirs = await self._build(trial.candidate), await self._build(other.candidate)
        if ours is None or theirs is None:
            return False
        name = trial.measurement.conditions.get("data_set", USUAL)
        return (await self._measurer.verify(ours, [name], baseline=theirs))[name].status == "ok"

    def _error(self, output: str | None, *dissenters: Trial) -> NoResultError:
        writes = "only zeros" if output in self._verifier.zero_outputs() else "the same values"
        fault = f"ignores the inputs: it writes {writes} to {output} whatever they are"
        fault = fault if output else "leaves a part of its output unwritten"
        configs = " and ".join(assignments(trial.candidate.config) for trial in dissenters)
        return NoResultError(
            f"the default config {self._history.judge} is the reference, but it {fault}. "
            f"{configs} contradict it, and agree with each other.\n"
            "Repair it, list other values first, or give the spec a `reference`."
        )

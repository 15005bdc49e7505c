"""One search of one space: whatever the strategy, the default goes first and nothing is proposed twice."""

import random

from records.candidate import Candidate, Observation
from search import strategies
from search.solver import OutOfEffortError
from search.space import Space
from search.strategies.grid import Grid
from search.strategies.random import Random


class Study:
    def __init__(self, space: Space, strategy: str, seed: int, trials: int | None = None) -> None:
        self.default = Candidate.of(space.default)
        self.gave_up = False  # whether configs may be left that the constraints hide too well
        self._taken: set[Candidate] = set()
        setting = strategies.Setting(space, random.Random(seed), self._taken, trials)
        self._strategy = strategies.create(strategy, setting)
        # A strategy with nothing to offer does not end the search: only the grid knows that nothing is left.
        self._proposers = [self._strategy] if strategy == "grid" else [self._strategy, Random(setting), Grid(setting)]

    def ask(self) -> Candidate | None:
        """A new candidate, or None when the space has run out."""
        candidate = self.default if self.default not in self._taken else self._propose()
        if candidate is not None:
            self._taken.add(candidate)
        return candidate

    def tell(self, observation: Observation) -> None:
        """Give a result for a candidate of the space, asked for or not."""
        self._taken.add(observation.candidate)
        self._strategy.tell(observation)

    def _propose(self) -> Candidate | None:
        for proposer in self._proposers:
            try:
                if (candidate := proposer.propose()) is not None:
                    return candidate
            except OutOfEffortError:
                self.gave_up = True
        return None

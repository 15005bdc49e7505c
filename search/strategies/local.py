"""Neighbours of the fastest configs so far. It is a part of `auto`, not a strategy to choose by name."""

import bisect

from records.candidate import Candidate, Observation
from search.strategies import Setting

_ELITE = 32
_DRAWS = 60


class Local:
    def __init__(self, setting: Setting) -> None:
        self._setting = setting
        self._elite: list[tuple[float, Candidate]] = []

    def propose(self) -> Candidate | None:
        space, generator = self._setting.space, self._setting.generator
        for draw in range(_DRAWS if self._elite else 0):
            # Start at the very best, and go down the list and further afield as the near ones prove taken.
            rank = min(int(generator.expovariate(1 / (0.7 + draw / 8))), len(self._elite) - 1)
            config = self._elite[rank][1].config
            for _ in range(1 + draw // 20):
                config = space.neighbour(config, generator)
            if (candidate := Candidate.of(config)) not in self._setting.taken:
                return candidate
        return None

    def tell(self, observation: Observation) -> None:
        if observation.time_ms is not None:
            bisect.insort(self._elite, (observation.time_ms, observation.candidate), key=lambda entry: entry[0])
            del self._elite[_ELITE:]

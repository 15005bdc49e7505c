"""Neighbours of the fastest configs so far. It is a part of `auto`, not a strategy to choose by name."""

import bisect

from records.candidate import Candidate, Observation
from search.sequences import Menu
from search.strategies import Setting

_ELITE = 32
_DRAWS = 60


class Local:
    def __init__(self, setting: Setting) -> None:
        self._setting = setting
        self._elite: list[tuple[float, Candidate]] = []

    def propose(self) -> Candidate | None:
        space, generator, taken = self._setting.space, self._setting.generator, self._setting.taken
        for draw in range(_DRAWS if self._elite else 0):
            # Start at the very best, and go down the list and further afield as the near ones prove taken.
            rank = min(int(generator.expovariate(1 / (0.7 + draw / 8))), len(self._elite) - 1)
            parent = self._elite[rank][1]
            config, changes_sequence = parent.config, self._setting.joint and generator.random() < 0.4
            if changes_sequence and (near := Menu(parent.plain).free_near(parent.transforms, taken, generator)):
                return near
            for _ in range(1 + draw // 20):
                config = space.neighbour(config, generator)
            if (candidate := Candidate.of(config, parent.transforms)) not in taken:
                return candidate
        return None

    def tell(self, observation: Observation) -> None:
        if observation.time_ms is not None:
            bisect.insort(self._elite, (observation.time_ms, observation.candidate), key=lambda entry: entry[0])
            del self._elite[_ELITE:]

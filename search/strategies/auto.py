"""The default: random configs first, then TPE to find good regions and local search to climb them."""

import itertools

from records.candidate import Candidate, Observation
from search.strategies import Setting, Strategy, create
from search.strategies.local import Local
from search.strategies.random import Random

_OPENING = 10
_COUNTABLE = 1000


class Auto:
    def __init__(self, setting: Setting) -> None:
        self._random = Random(setting)
        self._told = 0
        self._learners: list[Strategy] = []
        # A budget that covers the whole space leaves nothing to decide, so nothing is spent on deciding.
        if setting.joint or setting.trials is None or setting.space.size(min(setting.trials, _COUNTABLE)) is None:
            self._learners = [Local(setting), create("tpe", setting)]
        self._turns = itertools.cycle([*self._learners, *self._learners, self._random])

    def propose(self) -> Candidate | None:
        chosen = self._random if self._told < _OPENING else next(self._turns)
        return chosen.propose()

    def tell(self, observation: Observation) -> None:
        self._told += 1
        for learner in self._learners:
            learner.tell(observation)


STRATEGY = Auto

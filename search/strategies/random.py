"""Random candidates."""

from farm.records.candidate import Candidate, Observation
from farm.search.strategies import Setting

_DRAWS = 50


class Random:
    def __init__(self, setting: Setting) -> None:
        self._setting = setting

    def propose(self) -> Candidate | None:
        for _ in range(_DRAWS):
            candidate = Candidate.of(self._setting.space.sample(self._setting.generator))
            if self._setting.joint:
                candidate = self._setting.action_masks[candidate].sample(self._setting.generator)
            if candidate not in self._setting.taken:
                return candidate
        return None

    def tell(self, observation: Observation) -> None:
        """The draws do not depend on results."""


STRATEGY = Random

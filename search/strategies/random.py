"""Random candidates."""

from farm.records.candidate import Candidate
from farm.search.strategies import Strategy

_DRAWS = 50


class RandomSearch(Strategy):
    """Random search."""

    def propose(self) -> Candidate | None:
        for _ in range(_DRAWS):
            candidate = Candidate.of(self.setting.space.sample(self.setting.generator))
            if self.setting.joint:
                candidate = self.setting.action_masks[candidate].sample(self.setting.generator)
            if candidate not in self.setting.taken:
                return candidate
        return None

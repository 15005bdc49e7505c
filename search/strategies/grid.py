"""Every config in turn, in the order of the spec's values."""

from farm.records.candidate import Candidate
from farm.search.strategies import Strategy


class GridSearch(Strategy):
    """Exhaustive search, in the order of the spec's values."""

    def start(self) -> None:
        candidates = map(Candidate.of, self.setting.space)
        self._untried = (candidate for candidate in candidates if candidate not in self.setting.taken)

    def propose(self) -> Candidate | None:
        return next(self._untried, None)

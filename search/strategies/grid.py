"""Every config in turn, in the order of the spec's values."""

from farm.records.candidate import Candidate, Observation
from farm.search.strategies import Setting


class Grid:
    def __init__(self, setting: Setting) -> None:
        candidates = map(Candidate.of, setting.space)
        self._untried = (candidate for candidate in candidates if candidate not in setting.taken)

    def propose(self) -> Candidate | None:
        return next(self._untried, None)

    def tell(self, observation: Observation) -> None:
        """The order does not depend on results."""


STRATEGY = Grid

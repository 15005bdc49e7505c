"""What the process assumes of a space before any result: from how kernels usually behave, or from history."""

import random
from collections.abc import Sequence

import numpy as np

from farm.records.candidate import Candidate
from farm.records.log import Log
from farm.search.space import Space
from farm.search.surrogate.encoding import Encoder, Points
from farm.search.surrogate.process import Covariance
from farm.search.surrogate.transfer import Transfer

# Hardware favours powers of two. This much score is expected to be lost for each size that is not one,
# give or take the second figure, so that results soon overrule it.
_UNEVEN, _UNEVEN_DOUBT = 0.4, 0.2
# The sources' consensus is the score that is expected. How much of it holds, and of each source's own view, is learned.
_CONSENSUS, _CONSENSUS_DOUBT, _SOURCE_DOUBT = 1.0, 0.3, 0.6
_CONSENSUS_RELEVANCE = -2.5
_TOP = 40  # of each source


class Prior:
    """The Gaussian process's prior mean, trends and starting candidates."""

    def __init__(self, space: Space, joint: bool, history: Sequence[Log], generator: random.Random) -> None:
        self._encoder = Encoder(space, joint)
        history = [log for log in history if log.compares and self._encoder.reads(log.observations[-1].candidate)]
        self._transfer = Transfer(history, self._encoder, generator)
        self.is_warm = bool(self._transfer)
        self.kernel = Covariance.expected(np.array([*self._transfer.relevance, *[_CONSENSUS_RELEVANCE] * self.is_warm]))
        # Each source's fastest candidates, as near as this space has them.
        self.top_candidates = [self._top_candidates(log, space, joint, generator) for log in history]

    @staticmethod
    def _top_candidates(log: Log, space: Space, joint: bool, generator: random.Random) -> list[Candidate]:
        fastest = (each.candidate for each in log.fastest_first[:_TOP] if each.time_ms)
        return [Candidate.of(space.adapted(each.config, generator), each.transforms * joint) for each in fastest]

    def chances(self, candidates: Sequence[Candidate]) -> list[float]:
        """How often each should be drawn for the opening."""
        uneven = self._encoder(candidates)[1]
        chances: list[float] = np.exp(uneven.min() - uneven).tolist()
        return chances

    def __call__(self, candidates: Sequence[Candidate]) -> Points:
        inputs, uneven = self._encoder(candidates)
        if not self.is_warm:
            return Points(inputs, _UNEVEN_DOUBT * uneven[:, None], -_UNEVEN * uneven)
        consensus, departures = self._transfer(inputs)
        trends = np.column_stack([_UNEVEN_DOUBT * uneven, _CONSENSUS_DOUBT * consensus, _SOURCE_DOUBT * departures])
        return Points(np.column_stack([inputs, consensus]), trends, _CONSENSUS * consensus)

"""Shares one budget among the shapes that the farm chooses in a range."""

import dataclasses
import math
import time

from farm.tuning.options import SearchOptions

_SEARCH_SHARE, _COMPARING_SHARE = 0.7, 0.1  # of the time. The rest goes on the checks
_USUAL_S, _USUAL_TRIALS = 10.0, 12  # of one shape
_FEWEST_SHAPES, _SHAPES_PER_VARIABLE = 3, 8
_LEAST_S, _LEAST_TRIALS = 0.3, 2
_LEAST_COMPARING_MS, _MOST_COMPARING_MS = 200.0, 3000.0


class Allowance:
    """What is left of a range's time and trials. A shape that does not use up its share leaves it to later ones."""

    def __init__(self, search: SearchOptions, variables: int) -> None:
        self._search, self._most = search, _SHAPES_PER_VARIABLE * (1 + variables)
        self._trials_left = search.trials or math.inf
        search_s = _SEARCH_SHARE * (search.time_s or math.inf)
        self._deadline, self.spent_shapes = time.monotonic() + search_s, 0
        self.planned = int(max(_FEWEST_SHAPES, min(search_s / _USUAL_S, self._trials_left / _USUAL_TRIALS, self._most)))

    @property
    def shapes_left(self) -> int:
        has_time = time.monotonic() + _LEAST_S < self._deadline or self.spent_shapes < _FEWEST_SHAPES
        has_trials = self._trials_left >= (_LEAST_TRIALS if self.spent_shapes else 1)
        return (
            int(min(self._most - self.spent_shapes, max(self._trials_left / _LEAST_TRIALS, 1))) * has_time * has_trials
        )

    @property
    def comparing_ms(self) -> float:
        """The kernel time at each shape for timing its rivals, and as much again for its race."""
        share_ms = 1000 * _COMPARING_SHARE * (self._search.time_s or 0) / max(self.spent_shapes, 1) / 2
        return min(max(share_ms, _LEAST_COMPARING_MS), _MOST_COMPARING_MS)

    def share(self, at_once: int) -> SearchOptions:
        """For each of so many shapes, which are searched side by side."""
        shapes, search = max(self.planned - self.spent_shapes, at_once), self._search
        time_s = search.time_s and max((self._deadline - time.monotonic()) / shapes, _LEAST_S)
        trials = search.trials and int(
            min(max(self._trials_left // shapes, _LEAST_TRIALS), self._trials_left // at_once)
        )
        return dataclasses.replace(search, time_s=time_s, trials=trials)

    def spend(self, shapes: int, trials: int) -> None:
        self.spent_shapes, self._trials_left = self.spent_shapes + shapes, self._trials_left - trials

"""Shares one budget among the shapes that the farm chooses in a range."""

import dataclasses
import math
import time

from farm.tuning.options import SearchOptions

# Searches find the configs, and cost a build for each. Brief visits then find where one gives way to the next.
_SEARCH_SHARE, _VISITS_SHARE, _COMPARING_SHARE = 0.5, 0.2, 0.1  # of the time. The rest goes on the checks
_SEARCH_SHARE_OF_TRIALS = 0.8
_USUAL_S, _USUAL_TRIALS = 10.0, 12  # of one search
_LEAST_S, _VISIT_TRIALS = 2.0, 3  # a shorter search might get no further than the default
_FEWEST_SEARCHES, _SEARCHES_PER_VARIABLE, _VISITS_PER_VARIABLE = 3, 6, 12
_LEAST_COMPARING_MS, _MOST_COMPARING_MS = 200.0, 3000.0


class Allowance:
    """What is left of a range's time and trials. A shape that does not use up its share leaves it to later ones."""

    def __init__(self, search: SearchOptions, variables: int) -> None:
        self._search, self._shapes, self._trials = search, 0, 0
        time_s, self._most_trials = search.time_s or math.inf, search.trials or math.inf
        self._search_end = time.monotonic() + _SEARCH_SHARE * time_s
        self._end = self._search_end + _VISITS_SHARE * time_s
        self._search_trials = _SEARCH_SHARE_OF_TRIALS * self._most_trials
        most = _SEARCHES_PER_VARIABLE * (1 + variables)
        affordable = min(_SEARCH_SHARE * time_s / _USUAL_S, self._search_trials / _USUAL_TRIALS, most)
        self.searches = int(max(_FEWEST_SEARCHES, affordable))
        self._most_shapes = most + _VISITS_PER_VARIABLE * variables

    @property
    def is_searching(self) -> bool:
        has_time = time.monotonic() + _LEAST_S < self._search_end or self._shapes < _FEWEST_SEARCHES
        return has_time and self._shapes < self.searches

    @property
    def shapes_left(self) -> int:
        if not self.is_searching and time.monotonic() > self._end:
            return 0
        by_trials = max((self._most_trials - self._trials) / _VISIT_TRIALS, not self._shapes)
        return int(min(self._most_shapes - self._shapes, by_trials))

    @property
    def comparing_ms(self) -> float:
        """The kernel time at each shape for timing its rivals, and as much again for its race."""
        share_ms = 1000 * _COMPARING_SHARE * (self._search.time_s or 0) / max(self._shapes, 1) / 2
        return min(max(share_ms, _LEAST_COMPARING_MS), _MOST_COMPARING_MS)

    def share(self, at_once: int) -> SearchOptions:
        """For each of so many shapes, which are measured side by side."""
        search, room = self._search, (self._most_trials - self._trials) / at_once
        shapes = max(self.searches - self._shapes, at_once)
        time_s = search.time_s and (self._search_end - time.monotonic()) / shapes
        if not self.is_searching or (time_s is not None and time_s < _LEAST_S):
            return dataclasses.replace(search, time_s=None, trials=int(min(_VISIT_TRIALS, room)))
        trials = min(max((self._search_trials - self._trials) / shapes, _VISIT_TRIALS), room)
        return dataclasses.replace(search, time_s=time_s, trials=search.trials and int(trials))

    def spend(self, shapes: int, trials: int) -> None:
        self._shapes, self._trials = self._shapes + shapes, self._trials + trials

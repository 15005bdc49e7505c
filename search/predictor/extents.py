"""The sizes between which a candidate was tried, where that is no accident.

A table does not state its constraints, and the store does not hold what Triton's `prune_configs_by` would say. But a
config that was tried at every small size and at no large one was probably ruled out there.
"""

import math
from collections.abc import Sequence

import numpy as np

from farm.records.candidate import Candidate
from farm.records.log import Log
from farm.search.surrogate.encoding import Array

_CHANCE = math.log(1e-3)


def _border(below: float, above: float) -> float:
    """Between the logs of two sizes. A rule is likeliest to have the form `size <= a power of two`."""
    power = math.floor(above / math.log(2) - 1e-9) * math.log(2)
    return power + 1e-9 if power > below - 1e-9 and above - below < math.log(2) else (below + above) / 2


class Extents:
    """For each candidate, the bounds on a shape's place outside which it seems to have been left out on purpose."""

    def __init__(self, logs: Sequence[Log], places: Array) -> None:
        self._places, self._tasks = places, dict[Candidate, list[int]]()
        self._bounds: dict[Candidate, Array] = {}
        # A shape counts once, on however many devices it was tuned.
        if places.size:
            self._places, numbers = np.unique(places, axis=0, return_inverse=True)
            for number, log in zip(numbers.ravel().tolist(), logs, strict=True):
                for each in log.observations:
                    self._tasks.setdefault(each.candidate, []).append(number)

    def _bounds_of(self, tasks: Sequence[int]) -> Array:
        own, bounds = self._places[sorted(set(tasks))], []
        for every, least, most in zip(self._places.T, own.min(0), own.max(0), strict=True):
            lower, higher = every[every < least], every[every > most]
            # The two at the ends lie within it whatever the cause.
            is_chance = (len(own) - 2) * math.log(1 - (len(lower) + len(higher)) / len(every)) > _CHANCE
            bounds.append(
                (
                    -math.inf if is_chance or not len(lower) else _border(lower.max(), least),
                    math.inf if is_chance or not len(higher) else _border(most, higher.min()),
                )
            )
        return np.array(bounds).T

    def excludes(self, candidate: Candidate, place: Sequence[float]) -> bool:
        if candidate not in self._tasks:
            return False
        if candidate not in self._bounds:
            self._bounds[candidate] = self._bounds_of(self._tasks[candidate])
        least, most = self._bounds[candidate]
        return bool(((place < least) | (place > most)).any())

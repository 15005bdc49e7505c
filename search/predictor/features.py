"""Trials as vectors: what the model sees of a config, a shape and a device, and of how they fit each other."""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from farm.records.candidate import Candidate, Value
from farm.records.digest import digest
from farm.records.log import Log, Subject
from farm.search.predictor.tiling import Geometry, Tiling
from farm.search.space import Space
from farm.search.surrogate.encoding import Array, Encoder

Offer = tuple[Subject, Sequence[Candidate]]  # some candidates at one shape on one device

_ALIGNED = 16  # Triton compiles other code for a multiple of this, and it fills a vector register or a cache line
_MOST_PADDINGS = 64
# The log of each input's inverse length scale before there are trials: in the smooth term, and in the fine one.
_SIZE, _ALIGNMENT, _WORD, _DEVICE = (-2.0, -2.0), (-2.5, -2.0), (-1.0, 0.0), (-1.5, -0.5)
_BLOCKS, _WAVES, _FACTOR, _FINER_CONFIG = (-2.0, -1.5), (-1.5, -1.0), (-2.0, -1.5), 1.2
_PADDING_SLOPE, _IDLE_SLOPE = -2.0, -1.0  # the log of the standard deviation


@dataclass(frozen=True)
class Points:
    """Trials as the model sees them."""

    inputs: Array  # the covariance is a function of their distance
    trends: Array  # the target is linear in these
    tasks: NDArray[np.intp]  # the trials of a task share an offset; -1 stands for no task

    def __getitem__(self, rows: NDArray[np.intp] | slice) -> "Points":
        return Points(self.inputs[rows], self.trends[rows], self.tasks[rows])


def _values(logs: Sequence[Log], parameters: Mapping[str, Sequence[Value]]) -> dict[str, list[Value]]:
    found = {name: set(values) for name, values in parameters.items()}
    for candidate in {each.candidate for log in logs for each in log.observations}:
        for name, value in candidate.values:
            found.setdefault(name, set()).add(value)
    # Triton's configs have "None" for a parameter that they leave out, so numbers and strings may mix.
    return {name: sorted(found[name], key=lambda value: (isinstance(value, str), value)) for name in sorted(found)}


def _magnitude(value: Value | None, otherwise: float) -> float:
    return otherwise if value is None or isinstance(value, str) else min(max(abs(value), 1), 2**62)


def _distinct(offers: Sequence[Offer]) -> tuple[list[Candidate], list[int]]:
    """Their candidates, each once, and the number of each among those."""
    numbers: dict[Candidate, int] = {}
    which = [numbers.setdefault(each, len(numbers)) for _, candidates in offers for each in candidates]
    return list(numbers), which


class Features:
    """Encodes the trials of one kernel. A value, a variable or a device that the logs lack is encoded too."""

    def __init__(self, logs: Sequence[Log], parameters: Mapping[str, Sequence[Value]]) -> None:
        values = _values(logs, parameters)
        joint = any(each.candidate.transforms for log in logs for each in log.observations)
        self._encoder = Encoder(Space(values), joint)
        self._tiles = [
            name for name, its in values.items() if its[1:] and any(type(each) is int and each > 1 for each in its)
        ]
        pairs = {pair for log in logs for pair in log.subject.shape.items()}
        self._words = sorted(pair for pair in pairs if isinstance(pair[1], str))
        sizes: dict[str, list[float]] = {}
        for name, size in pairs - set(self._words):
            sizes.setdefault(name, []).append(_magnitude(size, 1))
        by_variety = sorted(sizes, key=lambda name: (not sizes[name][1:], name))
        self._usual = {name: float(np.median(sizes[name])) for name in by_variety}
        self._paddings = list(itertools.product(self._usual, self._tiles))[:_MOST_PADDINGS]
        self._devices = sorted({log.subject.device for log in logs})
        self._archs = sorted({log.subject.arch for log in logs} - {""})
        self.key = digest(values, joint, self._words, list(self._usual), self._devices, self._archs)

    def relevance(self, tiling: Tiling) -> Array:
        """What is expected of each input, in a row for each term."""
        of_config = [(each, each + _FINER_CONFIG) for each in self._encoder.relevance]
        of_shape = [_SIZE] * len(self._usual) + [_WORD] * len(self._words) + [_ALIGNMENT] * len(self._usual)
        of_device = [_DEVICE] * (len(self._devices) + 1 + len(self._archs))
        of_tiling = [_BLOCKS, _WAVES, *[_FACTOR] * len(tiling.factors)] * bool(tiling.factors)
        return np.array([*of_config, *of_shape, *of_device, *of_tiling]).T

    def slopes(self, points: Points) -> Array:
        """What is expected of each trend."""
        idle = points.trends.shape[1] - len(self._paddings)
        return np.array([_PADDING_SLOPE] * len(self._paddings) + [_IDLE_SLOPE] * idle)

    def place(self, subject: Subject) -> list[float]:
        """Where its shape lies among others."""
        sizes = [math.log(_magnitude(subject.shape.get(name), usual)) for name, usual in self._usual.items()]
        return [*sizes, *(float(subject.shape.get(name) == word) for name, word in self._words)]

    def _of_subject(self, subject: Subject) -> list[float]:
        aligned = [_magnitude(subject.shape.get(name), usual) % _ALIGNED == 0 for name, usual in self._usual.items()]
        devices = [*(subject.device == name for name in self._devices), subject.device not in self._devices]
        return [*self.place(subject), *aligned, *devices, *(subject.arch == arch for arch in self._archs)]

    def geometry(self, offers: Sequence[Offer]) -> Geometry:
        counts = [len(candidates) for _, candidates in offers]
        distinct, which = _distinct(offers)
        configs = [candidate.config for candidate in distinct]
        sizes = {
            name: np.repeat([float(_magnitude(subject.shape.get(name), usual)) for subject, _ in offers], counts)
            for name, usual in self._usual.items()
        }
        tiles = {
            name: np.array([_magnitude(each.get(name), 1) for each in configs], float)[which] for name in self._tiles
        }
        devices = np.repeat([subject.device for subject, _ in offers], counts)
        units = np.repeat([float(subject.limits.get("multiprocessors", 0)) for subject, _ in offers], counts)
        return Geometry(sizes, tiles, devices, units)

    def __call__(self, offers: Sequence[Offer], tiling: Tiling, tasks: Sequence[int]) -> Points:
        counts, geometry = [len(candidates) for _, candidates in offers], self.geometry(offers)
        distinct, which = _distinct(offers)
        of_configs = self._encoder(distinct)[0][which]
        of_subjects = np.repeat([self._of_subject(subject) for subject, _ in offers], counts, axis=0)
        of_tiling, idle = tiling(geometry)
        # Work that is done in whole tiles, over the work that is needed.
        paddings = [
            np.log(geometry.count((size, tile)) * geometry.tiles[tile] / geometry.sizes[size])
            for size, tile in self._paddings
        ]
        inputs = np.column_stack([of_configs, of_subjects, of_tiling])
        return Points(inputs, np.column_stack([*paddings, idle]), np.repeat(tasks, counts))

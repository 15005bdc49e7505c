"""Candidates as vectors. It also takes those of another version of the spec, with other values or parameters."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from farm.records.candidate import Candidate, Value
from farm.search.space import Parameter, Space
from ptxopt.actions import GROUP_OF, GROUPS, ORDERED_GROUPS, TRANSFORMS

Array = NDArray[np.floating]

# What a column's relevance, the log of its inverse length scale, is taken to be before there are results.
_USUAL, _DOUBTFUL, _UNLIKELY = -0.5, -1.5, -2.0
_USUAL_COLUMNS = 12  # with more columns than this, each is taken to matter less
_DIGITS = 16  # strings get a column each, or if there are more, a column for each digit of their number


@dataclass(frozen=True)
class Points:
    """Candidates as the process sees them."""

    inputs: Array  # the kernel is a function of their distance
    trends: Array  # the score is linear in these, with slopes that are learned
    prior: Array  # the score that is expected before any result

    def __getitem__(self, rows: Sequence[int] | NDArray[np.intp]) -> "Points":
        return Points(self.inputs[rows], self.trends[rows], self.prior[rows])

    def __add__(self, more: "Points") -> "Points":
        return Points(*map(np.concatenate, zip(vars(self).values(), vars(more).values(), strict=True)))


def _is_uneven(value: Value) -> bool:
    return not isinstance(value, str) and value > 0 and math.frexp(value)[0] != 0.5


class _Columns(dict[Value, list[float]]):
    """For each value of a parameter: the log of its size, whether it is uneven, and then its inputs."""

    def __init__(self, parameter: Parameter) -> None:
        values, self._parameter = parameter.values, parameter
        self._is_size = parameter.ordered and len(values) > 2 and all(float(value) >= 1 for value in values)
        self._flags = parameter.ordered and len(values) > 2 and len(set(map(_is_uneven, values))) == 2
        self._words = {value: number for number, value in enumerate(sorted(values, key=str))}
        self.log_range = math.log(float(max(values)) / float(min(values))) if self._is_size else 0.0

    def __missing__(self, value: Value) -> list[float]:
        parameter = self._parameter
        if parameter.ordered and isinstance(value, str):
            return self[parameter.values[0]]
        uneven = float(self._flags and _is_uneven(value))
        size = math.log(max(float(value), 1)) if self._is_size else 0.0
        inputs = [parameter.place(float(value)), *[uneven] * self._flags] if parameter.ordered else self._word(value)
        return self.setdefault(value, [size, uneven, *inputs])

    def _word(self, value: Value) -> list[float]:
        count, number = len(self._words), self._words.get(value)
        places = [_DIGITS**power for power in range(8) if _DIGITS**power < count]
        return [
            math.sqrt(0.5) * (number is not None and number // place % _DIGITS == digit)
            for place in places
            for digit in range(min(_DIGITS, -(-count // place)))
        ]


def _sequence_inputs(sequence: Sequence[str]) -> list[float]:
    """Which transforms it has, which groups, and which of each two that could swap comes first."""
    at = {GROUP_OF[name]: step for step, name in enumerate(sequence)}
    orders = [
        0.5 * np.sign(at[first] - at[second]) if first in at and second in at else 0.0
        for first, second in itertools.combinations(ORDERED_GROUPS, 2)
    ]
    return [*(float(name in sequence) for name in TRANSFORMS), *(float(group in at) for group in GROUPS), *orders]


class Encoder:
    """Encodes candidates as the input vectors of the Gaussian process."""

    def __init__(self, space: Space, joint: bool) -> None:
        self._columns = {name: _Columns(each) for name, each in space.parameters.items() if len(each.values) > 1}
        self._default, self._joint = space.default, joint
        self._sequences: dict[tuple[str, ...], list[float]] = {}
        self._log_range = sum(columns.log_range for columns in self._columns.values()) or 1.0
        width = sum(len(columns[self._default[name]]) - 2 for name, columns in self._columns.items())
        usual = _USUAL - math.log(max(1, width / _USUAL_COLUMNS)) / 2
        of_sequences = [_DOUBTFUL] * len(TRANSFORMS) + [_UNLIKELY] * (len(_sequence_inputs(())) - len(TRANSFORMS))
        self.relevance = np.array([usual] * width + [_DOUBTFUL] + of_sequences * joint)

    def reads(self, candidate: Candidate) -> bool:
        """Whether anything of the candidate is searched here."""
        return self._joint or any(name in self._columns for name, _ in candidate.values)

    def __call__(self, candidates: Sequence[Candidate]) -> tuple[Array, Array]:
        """Their inputs, and how many sizes of each are uneven: not a power of two."""
        configs, count = [candidate.config for candidate in candidates], len(candidates)
        blocks, sums = [], np.zeros((count, 2))
        for name, columns in self._columns.items():
            numbers: dict[Value, int] = {}
            rows = [numbers.setdefault(config.get(name, self._default[name]), len(numbers)) for config in configs]
            block = np.array([columns[value] for value in numbers])[rows]
            sums += block[:, :2]
            blocks.append(block[:, 2:])
        # The product of all sizes stands for the work or the memory of a block, which no one of them shows.
        blocks.append(sums[:, :1] / self._log_range)
        if self._joint:
            for sequence in {candidate.transforms for candidate in candidates} - self._sequences.keys():
                self._sequences[sequence] = _sequence_inputs(sequence)
            blocks.append(np.array([self._sequences[candidate.transforms] for candidate in candidates]))
        return np.hstack(blocks).astype(np.float32), sums[:, 1].astype(np.float32)

"""The shapes that a spec's `dynamic` spans, and which of them its constraints allow."""

import ast
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence

from farm.records.candidate import Shape, Value, assignments
from farm.records.decision_tree import Box, Sizes, box_text, holds
from farm.records.errors import FarmError
from farm.search.expression import Expression, ExpressionError
from farm.search.space import EmptySpaceError, Space

_BASES = (2, 3, 5, 7, 11, 13, 17, 19)  # of a Halton sequence, one for each variable that a spec may have
_MOST_UNITS, _NEAREST_TRIED, _ADJACENT = 24, 400, 8


def _radical_inverse(number: int, base: int) -> float:
    return 0.0 if not number else (number % base + _radical_inverse(number // base, base)) / base


def _log(size: int) -> float:
    return math.log(size or 0.5)


def distance(a: Sizes, b: Sizes) -> float:
    return math.hypot(*(_log(size) - _log(b[name]) for name, size in a.items()))


class ShapeRange:
    """The values of the dynamic variables, at one value of each other shape variable.

    `constraints` may use the `parameters`; a shape is allowed if some config meets them all.
    """

    def __init__(
        self, box: Box, fixed: Shape, parameters: Mapping[str, Sequence[Value]], constraints: Sequence[Expression]
    ) -> None:
        self.box, self.fixed = box, fixed
        self._constraints = [part for each in constraints for part in each.conjuncts()]
        self._own = [each for each in self._constraints if not each.names.isdisjoint(box)]
        self._parameters, self._allows = parameters, functools.cache(self._has_a_config)
        names = {name for each in self._own for name in each.names}
        written = (node.value for each in self._own for node in ast.walk(each.tree) if isinstance(node, ast.Constant))
        listed = (value for name in names & parameters.keys() for value in parameters[name])
        numbers = [*written, *(fixed[name] for name in names & fixed.keys()), *listed]
        # What a constraint may want a size to be a multiple of, or may compare it with.
        self._units = sorted({each for each in numbers if type(each) is int and each > 1})[:_MOST_UNITS]

    def __str__(self) -> str:
        return ",".join(filter(None, [box_text(self.box), assignments(self.fixed)]))

    def shape(self, sizes: Sizes) -> Shape:
        return {**sizes, **self.fixed}

    def sizes(self, shape: Shape) -> dict[str, int]:
        return {name: int(shape[name]) for name in self.box}

    def has(self, shape: Shape) -> bool:
        is_alike = shape.keys() == {*self.box, *self.fixed} and self.fixed.items() <= shape.items()
        return is_alike and holds(self.box, shape) and self.allows(self.sizes(shape))

    def allows(self, sizes: Sizes) -> bool:
        return not self._own or self._allows(*(sizes[name] for name in self.box))

    def near(
        self, sizes: Sizes, within: Box | None = None, accepts: Callable[[Sizes], bool] | None = None
    ) -> dict[str, int] | None:
        """The nearest of some likely shapes that it `accepts`, or else that the constraints allow."""
        within, accepts = within or self.box, accepts or self.allows
        sizes = {name: min(max(sizes[name], low), high) for name, (low, high) in within.items()}
        if accepts(sizes):
            return sizes
        choices = [self._choices(sizes[name], *within[name], list(sizes.values())) for name in sizes]
        share = math.ceil((8 * _NEAREST_TRIED) ** (1 / len(choices)))
        shapes = (dict(zip(sizes, each, strict=True)) for each in itertools.product(*(its[:share] for its in choices)))
        tried = sorted(shapes, key=lambda each: distance(each, sizes))[:_NEAREST_TRIED]
        return next(filter(accepts, tried), None)

    def spread(self, count: int) -> list[dict[str, int]]:
        """Up to so many allowed shapes, spread evenly in their logarithms: the middle, the ends, and then between."""
        found: list[dict[str, int]] = []
        for shares in itertools.islice(self._shares(), 4 * count + 16):
            ends = zip(self.box.items(), shares, strict=True)
            wanted = {name: round(math.exp(_log(a) + share * (_log(b) - _log(a)))) for (name, (a, b)), share in ends}
            if (sizes := self.near(wanted)) and sizes not in found:
                found.append(sizes)
            if len(found) == count:
                break
        return found

    def landmarks(self) -> list[dict[str, int]]:
        """The allowed shapes at which a constraint may change its mind."""
        values = dict.fromkeys(unit + step for unit in self._units for step in (0, -1, 1))
        return list(filter(None, (self.near(dict.fromkeys(self.box, value)) for value in values)))

    def _shares(self) -> Iterator[Sequence[float]]:
        yield from ([share] * len(self.box) for share in (0.5, 0, 1))
        for number in itertools.count(2):
            yield [_radical_inverse(number, base) for base in _BASES[: len(self.box)]]

    def _choices(self, size: int, low: int, high: int, others: Sequence[int]) -> list[int]:
        """Itself first, and then the round numbers around it before its plain neighbours."""
        units = {a * b for a in (1, *self._units) for b in (1, *self._units)} | {*others}
        units |= {1 << power for power in range(size.bit_length() + 1)}
        rounded = {(size // unit + up) * unit for unit in units - {0} for up in (0, 1)} | {low, high}
        adjacent = set(range(size - _ADJACENT, size + _ADJACENT + 1)) - rounded
        ordered = (each for its in (rounded, adjacent) for each in sorted(its, key=lambda each: abs(each - size)))
        return [each for each in ordered if low <= each <= high]

    def _has_a_config(self, *values: int) -> bool:
        try:
            Space(self._parameters, self._constraints, {**self.fixed, **dict(zip(self.box, values, strict=True))})
        except EmptySpaceError:
            return False
        except ExpressionError as error:
            raise FarmError(f"constraints: {error}") from None
        return True

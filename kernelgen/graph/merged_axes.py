"""Makes one axis of two, such as an image's rows and columns, where the inner one has a run-time length.

A schedule can fuse two loops only by the inner one's largest extent. Without this, a register tile could not span the
short rows of a small image, and each of them would read all the weights again.
"""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence

from kernelgen.compute.attention import attentions
from kernelgen.compute.operator import Formula, Operator, unused
from kernelgen.derive.structure import moving, tiling_of
from kernelgen.expr.conditions import at_most, below, in_range
from kernelgen.expr.facts import NO_FACTS
from kernelgen.expr.lengths import axis_for, product
from kernelgen.expr.nodes import (
    TRUE,
    ZERO,
    Bounded,
    Buffer,
    Expr,
    Load,
    Op,
    Var,
    buffer_over,
    length_of,
    loads_in,
    separate,
    walk,
)
from kernelgen.expr.simplify import make, maximum, minimum, replace_loads, substitute
from kernelgen.schedule.storage import operands

Lengths = tuple[Expr, Expr]


def _pairs(formula: Formula) -> Iterator[tuple[Var, Var]]:
    for axes in (formula.axes, formula.reduce_axes):
        yield from (pair for pair in itertools.pairwise(moving(axes)) if isinstance(pair[1], Bounded))


def _lengths(pair: tuple[Var, Var]) -> Lengths:
    return length_of(pair[0]), length_of(pair[1])


def _place(read: Load, pair: tuple[Var, Var]) -> tuple[int, int] | None:
    """The dimensions that the pair covers, if it runs straight through them."""
    dimensions = [at for at, size in enumerate(read.buffer.shape) if size > 1]
    for first, second in itertools.pairwise(dimensions):
        lengths = read.buffer.actual_shape[first], read.buffer.actual_shape[second]
        if (read.indices[first], read.indices[second]) == pair and lengths == _lengths(pair):
            return first, second
    return None


def _are_rows(formula: Formula, pair: tuple[Var, Var]) -> bool:
    """Of a contraction, whose tiles then divide once for each row and not for each element."""
    is_alike = all((pair[0] in part.variables) == (pair[1] in part.variables) for part in operands(formula))
    return bool(formula.reducer) and is_alike and pair[1] in tiling_of(formula).rows


def _joined(items: Sequence[Expr], place: tuple[int, int], both: Expr) -> list[Expr]:
    return [*items[: place[0]], both, *items[place[1] + 1 :]]


class _Merger:
    """Of all neighbouring axes in an operator that have these two lengths."""

    def __init__(self, operator: Operator, lengths: Lengths) -> None:
        self._operator, self._lengths = operator, lengths
        found = {each.buffer: [its for its in _pairs(each) if _lengths(its) == lengths] for each in operator.formulas}
        self._pairs = {buffer: pairs[0] for buffer, pairs in found.items() if pairs}
        places: dict[Buffer, set[tuple[int, int] | None]] = {}
        for formula in operator.formulas:
            pair = self._pairs.get(formula.buffer)
            is_spatial = pair and pair[0] in formula.axes
            own = (formula.axes.index(pair[0]), formula.axes.index(pair[1])) if pair and is_spatial else None
            places[formula.buffer] = {own}
            for read in loads_in(formula.body):
                if read.buffer not in found:
                    places.setdefault(read.buffer, set()).add(_place(read, pair) if pair else None)
        self._places = {buffer: place for buffer, (place, *others) in places.items() if place and not others}

    def merged(self) -> Operator | None:
        """None if it would cost divisions, and no contraction gains by it."""
        old = self._operator
        if any(
            length_of(axis).variables.intersection(pair)
            for each in old.formulas
            if (pair := self._pairs.get(each.buffer))
            for axis in (*each.axes, *each.reduce_axes)
        ):
            return None
        formulas = tuple(map(self._formula, old.formulas))
        is_free = all(
            _hard_operations(new) <= _hard_operations(its) for its, new in zip(old.formulas, formulas, strict=True)
        )
        if not is_free and not any(
            _are_rows(each, self._pairs[each.buffer]) for each in old.formulas if each.buffer in self._pairs
        ):
            return None
        arguments = tuple(dataclasses.replace(each, buffer=self._buffer(each.buffer)) for each in old.arguments)
        return dataclasses.replace(old, arguments=arguments, formulas=formulas)

    def _buffer(self, old: Buffer) -> Buffer:
        if old not in self._places:
            return old
        lengths = _joined(old.actual_shape, self._places[old], product(*self._lengths))
        return buffer_over(old.name, old.dtype, [axis_for("", length) for length in lengths])

    def _formula(self, old: Formula) -> Formula:
        pair, inner = self._pairs.get(old.buffer), maximum(self._lengths[1], 1)
        both = axis_for(unused("m", [axis.name for axis in (*old.axes, *old.reduce_axes)]), product(*self._lengths))

        def viewed(read: Load) -> Load:
            if (place := self._places.get(read.buffer)) is None:
                return read
            is_straight = pair and _place(read, pair) == place
            index = both if is_straight else make("mul", read.indices[place[0]], inner) + read.indices[place[1]]
            return Load(self._buffer(read.buffer), tuple(_joined(read.indices, place, index)), read.mask)

        def axes(given: tuple[Var, ...]) -> tuple[Var, ...]:
            if not pair or pair[0] not in given:
                return given
            return (*given[: given.index(pair[0])], both, *given[given.index(pair[1]) + 1 :])

        body = replace_loads(old.body, viewed)
        if pair:
            body = substitute(body, {pair[0]: make("floordiv", both, inner), pair[1]: make("mod", both, inner)})
            body = body if _has_choices(body) else replace_loads(body, lambda read: _clamped(read, both))
        return dataclasses.replace(
            old, buffer=self._buffer(old.buffer), axes=axes(old.axes), body=body, reduce_axes=axes(old.reduce_axes)
        )


def _hard_operations(formula: Formula) -> int:
    indices = (node for node in walk(formula.body) if isinstance(node, Op) and node.dtype == ZERO.dtype)
    return sum(node.name in ("floordiv", "mod", "mul") for node in indices)


def _has_choices(body: Expr) -> bool:
    return any(isinstance(node, Op) and node.name == "select" for node in walk(body))


def _clamped(read: Load, axis: Var) -> Load:
    """The clamps never take effect. They let the compiler see that, so that it puts no test into the innermost loop."""
    known, indices = NO_FACTS.assuming(in_range(read.variables)), []
    for index, length in zip(read.indices, read.buffer.actual_shape, strict=True):
        divided, rest = separate(index, [axis])
        is_shown = below(index, length, known) is TRUE
        is_plain = not any(isinstance(var, Bounded) for var in rest.variables) and all(
            type(var) is Var for var in rest.variables
        )
        if divided is not ZERO and not is_shown and is_plain and not index.buffers and at_most(0, divided) is TRUE:
            index = minimum(divided, length - 1 - NO_FACTS.bounds(rest).high) + rest
        indices.append(index)
    return Load(read.buffer, tuple(indices), read.mask)


def with_merged_axes(operator: Operator) -> Operator:
    """Its arguments keep their order and their bytes."""
    outputs = [each.buffer for each in operator.arguments]
    if any(each.is_ordered for each in operator.formulas) or attentions(operator.formulas, outputs):
        return operator  # their rules need their axes as they are
    for lengths in dict.fromkeys(_lengths(pair) for formula in operator.formulas for pair in _pairs(formula)):
        if merged := _Merger(operator, lengths).merged():
            return with_merged_axes(merged)
    return operator

"""Lets a decoder's cache grow in place: an output that is an input with more rows need not copy the old ones.

Such an output gets room for spare rows, so that its caller can pass the same memory as the next call's input.
"""

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import NamedTuple

from kernelgen.compute.external import External
from kernelgen.compute.operator import Formula
from kernelgen.compute.tensor import placeholder
from kernelgen.expr.conditions import below
from kernelgen.expr.dtypes import size_of
from kernelgen.expr.lengths import axis_for, product
from kernelgen.expr.nodes import ZERO, Buffer, Expr, Load, Op, Size, length_of
from kernelgen.expr.simplify import substitute
from kernelgen.graph.dims import dim
from kernelgen.graph.flow import ExternalCall, Flow, element, with_loads

_APPEND = {"c": (Path(__file__).with_name("append_rows.c"), "kernelgen_append_rows")}


class Cache(NamedTuple):
    """The positions of an input and of the output that continues it along an axis."""

    input: int
    output: int
    axis: int


def _source(formula: Formula, formulas: Mapping[Buffer, Formula]) -> Formula:
    """The formula of which it is a plain copy, or else itself."""
    read = formula.body
    is_copy = isinstance(read, Load) and not formula.reducer and read is element(read.buffer, formula.axes)
    if isinstance(read, Load) and is_copy and read.buffer.lengths == formula.buffer.lengths and read.buffer in formulas:
        return _source(formulas[read.buffer], formulas)
    return formula


def _joinings(flow: Flow) -> dict[Cache, Formula]:
    formulas, readers, found = {each.buffer: each for each in flow.formulas}, flow.readers(), dict[Cache, Formula]()
    passed = {buffer for call in flow.calls for buffer in call.inputs}
    for at, output in enumerate(flow.outputs):
        match joining := _source(formulas[output], formulas) if output in formulas else None:
            case Formula(buffer, axes, Op("select", (test, Load(past) as read, _)), None) if past in flow.inputs:
                is_alone = (
                    readers[past] == {buffer} and passed.isdisjoint((past, buffer)) and joining not in found.values()
                )
                grown = [
                    axis
                    for axis, pair in enumerate(zip(past.actual_shape, buffer.actual_shape, strict=False))
                    if len(set(pair)) > 1
                ]
                if (
                    is_alone
                    and read is element(past, axes)
                    and len(grown) == 1
                    and past not in joining.body.children[2].buffers
                ):
                    kept = past.actual_shape[axis := grown[0]]
                    if kept.variables and test is below(axes[axis], kept):
                        found[Cache(flow.inputs.index(past), at, axis)] = joining
    return found


def caches_of(flow: Flow) -> list[Cache]:
    return list(_joinings(flow))


def spare_rows(flow: Flow, caches: Collection[Cache]) -> Size:
    """The run-time size that says how many rows each cache has room for, beyond those that it holds after a call."""
    return Size("spare rows", max(flow.outputs[each.output].shape[each.axis] for each in caches) + 1, 0)


def _appended(flow: Flow, cache: Cache, joining: Formula, spare: Expr) -> Formula:
    """Adds the call that writes the output, and gives the formula of the new rows."""
    past, output, axis = flow.inputs[cache.input], flow.outputs[cache.output], joining.axes[cache.axis]
    before, after = output.actual_shape[: cache.axis], output.actual_shape[cache.axis + 1 :]
    kept, room = past.actual_shape[cache.axis], length_of(axis) + spare
    row = axis_for(axis.name, added := length_of(axis) - kept)
    rows, present = flow.like(joining.buffer, (*before, added, *after)), flow.like(output, (*before, room, *after))
    numbers = map(dim, (product(*before), kept, added, room, product(size_of(output.dtype), *after)))
    function = External((placeholder(1), placeholder(1), *numbers), (((1,), "uint8"),), _APPEND, (1, 1, 1), (1, 1, 1))
    flow.calls.append(ExternalCall(function, (past, rows), (present,), flow.origins[joining.buffer][0]))
    flow.outputs[cache.output] = present
    body = substitute(joining.body.children[2], {axis: kept + (row if row.extent > 1 else ZERO)})
    return Formula(rows, tuple(row if each is axis else each for each in joining.axes), body)


def append_in_place(flow: Flow, caches: Collection[Cache], spare: Expr) -> None:
    rows: dict[Buffer, Formula] = {}
    moved: dict[Buffer, Buffer] = {}
    for cache, joining in _joinings(flow).items():
        if cache in caches:
            output, rows[joining.buffer] = flow.outputs[cache.output], _appended(flow, cache, joining, spare)
            moved[joining.buffer] = moved[output] = flow.outputs[cache.output]

    def redirected(read: Load) -> Load:
        return Load(moved.get(read.buffer, read.buffer), read.indices, read.mask)

    kept = (rows.get(each.buffer, each) for each in flow.formulas if each.buffer in rows or each.buffer not in moved)
    flow.formulas = [with_loads(each, redirected) for each in kept]

"""Lets a decoder's cache grow in place: an output that is an input with more rows need not copy the old ones.

Such an output gets room for spare rows, so that its caller can pass the same memory as the next call's input.
"""

from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from kernelgen.compute.external import External
from kernelgen.compute.operator import Formula
from kernelgen.compute.tensor import placeholder
from kernelgen.expr.conditions import below
from kernelgen.expr.dtypes import size_of
from kernelgen.expr.facts import NO_FACTS
from kernelgen.expr.lengths import axis_for, product
from kernelgen.expr.nodes import ZERO, Buffer, Const, Expr, Load, Op, Size, Var, const, length_of, sizes_in
from kernelgen.expr.simplify import cast, replaced, substitute
from kernelgen.graph.dims import dim
from kernelgen.graph.flow import ExternalCall, Flow, element, with_loads

_SOURCE = Path(__file__).with_name("append_rows.c")
_OVERWRITING = "a sample would overwrite rows of its cache, so the cache's output needs memory of its own"


class Cache(NamedTuple):
    """The positions of an input and of the output that continues it along an axis."""

    input: int
    output: int
    axis: int


class _Growth(NamedTuple):
    """How a cache's output is made."""

    formula: Formula
    row: Var  # runs through the new rows, in the place of the axis that grows
    new: Expr  # an element of those
    start: Expr | None = None  # where they go, if data says that. Zeros then follow them


def _source(formula: Formula, formulas: Mapping[Buffer, Formula]) -> Formula:
    """The formula of which it is a plain copy, or else itself."""
    read = formula.body
    is_copy = isinstance(read, Load) and not formula.reducer and read is element(read.buffer, formula.axes)
    if isinstance(read, Load) and is_copy and read.buffer.lengths == formula.buffer.lengths and read.buffer in formulas:
        return _source(formulas[read.buffer], formulas)
    return formula


def _is_count(test: Expr, place: Expr, count: Expr) -> bool:
    """Whether it tests that a place from data is below a count."""
    if isinstance(count, Const):
        return test is Op("le", (place, const(count.value - 1, "int32")), "bool")
    return test is Op("lt", (place, cast(count, "int32")), "bool")


def _growth(formula: Formula, past: Buffer, at: int) -> _Growth | None:
    axis, old, kept = formula.axes[at], element(past, formula.axes), past.actual_shape[at]
    row = axis_for(f"new_{axis.name}", added := length_of(axis) - kept)
    position = row if row.extent > 1 else ZERO
    match formula.body:
        case Op("select", (test, first, new)) if test is below(axis, kept) and past not in new.buffers:
            if first is old:
                return _Growth(formula, row, substitute(new, {axis: kept + position}))
        case _:
            return None
    match first, new:
        case (
            Op("select", (Op("le", (Op("sub", (own, start)) as place, Const(-1))), read, other)),
            Op("select", (is_new, value, zero)),
        ) if (read, other, own) == (old, new, cast(axis, "int32")) and _is_count(is_new, place, added):
            value, limit = replaced(value, {place: cast(position, "int32")}), cast(kept, "int32")
            is_clamped = isinstance(start, Op) and start.name == "min" and limit in start.args
            is_outer = start.variables <= {*formula.axes[:at], *sizes_in(start)}
            if zero is const(0, zero.dtype) and axis not in value.variables and is_outer and is_clamped:
                return _Growth(formula, row, value, start) if NO_FACTS.bounds(start).low >= 0 else None
    return None


def _growths(flow: Flow) -> dict[Cache, _Growth]:
    formulas, readers, found = {each.buffer: each for each in flow.formulas}, flow.readers(), dict[Cache, _Growth]()
    taken = {buffer for call in flow.calls for buffer in call.inputs}
    for number, formula in (
        (at, _source(formulas[its], formulas)) for at, its in enumerate(flow.outputs) if its in formulas
    ):
        shape = formula.buffer.actual_shape
        for past in (
            each for each in flow.inputs if readers[each] == {formula.buffer} and len(each.shape) == len(shape)
        ):
            axes = [at for at, length in enumerate(past.actual_shape) if length is not shape[at]]
            is_fit = len(axes) == 1 and past.actual_shape[axes[0]].variables and not formula.reducer
            if is_fit and taken.isdisjoint((past, formula.buffer)) and (growth := _growth(formula, past, axes[0])):
                found[Cache(flow.inputs.index(past), number, axes[0])] = growth
                taken.add(formula.buffer)
    return found


def caches_of(flow: Flow) -> list[Cache]:
    return list(_growths(flow))


def spare_rows(flow: Flow, caches: Collection[Cache]) -> Size:
    """The run-time size that says how many rows each cache has room for, beyond those that it holds after a call."""
    return Size("spare rows", max(flow.outputs[each.output].shape[each.axis] for each in caches) + 1, 0)


def _appended(flow: Flow, cache: Cache, growth: _Growth, spare: Expr) -> list[Formula]:
    """Adds the call that writes the output, and gives the formulas of what that reads."""
    past, (joining, row, new, start) = flow.inputs[cache.input], growth
    kept, added, origins = past.actual_shape[cache.axis], length_of(row), flow.origins[joining.buffer]
    axes = (*joining.axes[: cache.axis], row, *joining.axes[cache.axis + 1 :])
    formulas = [Formula(flow.like(joining.buffer, map(length_of, axes)), axes, new)]
    if start:
        outer = axes[: cache.axis] or (Var("i", 1),)
        formulas.append(Formula(starts := flow.buffer("starts", "int32", map(length_of, outer)), outer, start))
        flow.origins[starts] = origins[:1]
    _add_call(flow, cache, (past, *(each.buffer for each in formulas)), (kept, added, spare), origins[0])
    return formulas


def _add_call(flow: Flow, cache: Cache, inputs: Sequence[Buffer], rows: Sequence[Expr], node: int) -> None:
    """The inputs are the old rows, the new ones, and perhaps where those start."""
    output, (kept, added, spare) = flow.outputs[cache.output], rows
    before, after = output.actual_shape[: cache.axis], output.actual_shape[cache.axis + 1 :]
    sizes = product(*before), kept, added, kept + added + spare, product(size_of(output.dtype), *after)
    arguments = (*(placeholder(1) for _ in inputs), *map(dim, sizes))
    sources = {"c": (_SOURCE, "kernelgen_insert_rows" if inputs[2:] else "kernelgen_append_rows")}
    function = External(arguments, (((1,), output.dtype),), sources, (1, 1, 1), (1, 1, 1), _OVERWRITING)
    present = flow.outputs[cache.output] = flow.like(output, (*before, kept + added + spare, *after))
    flow.calls.append(ExternalCall(function, tuple(inputs), (present,), node))


def append_in_place(flow: Flow, caches: Collection[Cache], spare: Expr) -> None:
    """A cache that the flow does not continue starts anew, as in the first step of a merged decoder."""
    instead: dict[Buffer, list[Formula]] = {}
    moved: dict[Buffer, Buffer] = {}
    growths = _growths(flow)
    for cache in (each for each in caches if each not in growths):
        new, node = flow.outputs[cache.output], len(flow.graph.nodes) - 1
        rows = ZERO, new.actual_shape[cache.axis], spare
        _add_call(flow, cache, (flow.inputs[cache.input], new), rows, flow.origins.get(new, [node])[0])
    for cache, growth in growths.items():
        if cache in caches:
            instead[output := flow.outputs[cache.output]] = []
            instead[growth.formula.buffer] = _appended(flow, cache, growth, spare)
            moved[growth.formula.buffer] = moved[output] = flow.outputs[cache.output]

    def redirected(read: Load) -> Load:
        return Load(moved.get(read.buffer, read.buffer), read.indices, read.mask)

    flow.formulas = [with_loads(new, redirected) for old in flow.formulas for new in instead.get(old.buffer, [old])]

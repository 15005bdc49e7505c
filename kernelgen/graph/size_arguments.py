"""Gives a step's operator the sizes that its kernel takes, in place of the model's symbolic dimensions."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping

from kernelgen.compute.operator import Formula, Operator
from kernelgen.expr.dtypes import BOOL, INDEX
from kernelgen.expr.facts import NO_FACTS
from kernelgen.expr.lengths import axis_for
from kernelgen.expr.nodes import Buffer, Const, Expr, Load, Size, Sum, const, length_of, sizes_in, walk
from kernelgen.expr.simplify import replace_loads, replaced


def _expressions(operator: Operator) -> Iterator[Expr]:
    for argument in operator.arguments:
        yield from argument.buffer.lengths
    for formula in operator.formulas:
        yield from (*map(length_of, (*formula.axes, *formula.reduce_axes)), formula.body)


def _parts(node: Expr, seen: set[Expr]) -> Iterator[Expr]:
    """The largest that depend on sizes alone, but a sum is taken apart, since the kernel's loops can use its terms."""
    if node in seen or not (sizes := sizes_in(node)):
        return
    seen.add(node)
    is_size = sizes == node.variables and node.dtype == INDEX and not isinstance(node, Sum)
    if is_size and all(part.dtype in (INDEX, BOOL) for part in walk(node)):
        yield node
    else:
        for child in node.children:
            yield from _parts(child, seen)


def _rewritten(operator: Operator, change: Callable[[Expr], Expr]) -> Operator:
    """With every length changed, and the extents that follow from those."""

    def buffer(old: Buffer) -> Buffer:
        axes = [axis_for("", change(length)) for length in old.lengths]
        lengths = tuple(map(length_of, axes))
        is_fixed = all(isinstance(each, Const) for each in lengths)
        return (
            old._replace(shape=tuple(axis.extent for axis in axes), lengths=() if is_fixed else lengths)
            if axes
            else old
        )

    def formula(old: Formula) -> Formula:
        new = {axis: axis_for(axis.name, change(length_of(axis))) for axis in (*old.axes, *old.reduce_axes)}
        body = replaced(change(old.body), {its: axis if axis.extent > 1 else const(0) for its, axis in new.items()})
        body = replace_loads(body, lambda read: Load(buffer(read.buffer), read.indices, read.mask))
        axes, reduced = (tuple(map(new.__getitem__, its)) for its in (old.axes, old.reduce_axes))
        return dataclasses.replace(old, buffer=buffer(old.buffer), axes=axes, body=body, reduce_axes=reduced)

    arguments = tuple(dataclasses.replace(each, buffer=buffer(each.buffer)) for each in operator.arguments)
    return dataclasses.replace(operator, arguments=arguments, formulas=tuple(map(formula, operator.formulas)))


def with_size_arguments(operator: Operator) -> tuple[Operator, tuple[Expr, ...]]:
    """And what the caller passes for each. Operators that differ only in how their sizes come about are then equal."""
    seen: set[Expr] = set()
    if not (parts := [part for root in _expressions(operator) for part in _parts(root, seen)]):
        return operator, ()
    ranges = map(NO_FACTS.bounds, parts)
    # A size is never negative, so a part that may be is passed with an offset.
    sizes = [
        (Size(f"s{at}", high - min(low, 0) + 1, max(low, 0)), min(low, 0)) for at, (low, high) in enumerate(ranges)
    ]
    values = {part: size + offset for part, (size, offset) in zip(parts, sizes, strict=True)}
    operator = _rewritten(operator, lambda expr: replaced(expr, values))
    passed = tuple(part - offset for part, (_, offset) in zip(parts, sizes, strict=True))
    return dataclasses.replace(operator, sizes=tuple(size for size, _ in sizes)), passed


def at_sizes(operator: Operator, sizes: Mapping[str, int]) -> Operator:
    """With fixed shapes."""
    values: dict[Expr, Expr] = {size: const(sizes[size.name]) for size in operator.sizes}
    return dataclasses.replace(_rewritten(operator, lambda expr: replaced(expr, values)), sizes=())

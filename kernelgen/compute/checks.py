"""What a formula must pass when it is written: its axes are its own, and no index leaves its tensor."""

import math
from collections.abc import Iterator, Mapping, Sequence

from kernelgen.compute.definition import Read, given_name
from kernelgen.compute.operator import is_carried
from kernelgen.compute.value import Value
from kernelgen.errors import DefinitionError
from kernelgen.expr.conditions import all_of, at_most, below, conjuncts, in_range, negation, within
from kernelgen.expr.dtypes import BOOL
from kernelgen.expr.facts import NO_FACTS
from kernelgen.expr.nodes import TRUE, Expr, Load, Op, Size, Var, const, sizes_in

_TRIED_POINTS = 1 << 24


def _reads(node: Expr, reads: Mapping[Load, Read], path: Expr, seen: set[object]) -> Iterator[tuple[Load, Read, Expr]]:
    """Each load, with the condition under which it is evaluated."""
    if not node.buffers or (node, path) in seen:
        return
    seen.add((node, path))
    paths = [path] * len(node.children)
    if isinstance(node, Op) and node.name == "select":
        paths[1:] = all_of([path, node.args[0]]), all_of([path, negation(node.args[0])])
    for child, its_path in zip(node.children, paths, strict=True):
        yield from _reads(child, reads, its_path, seen)
    if isinstance(node, Load):
        if (tensor := reads[node].tensor).is_implicit and tensor.formula:
            # An outer reduction over the same axis has conditions that say nothing of this one's.
            kept = all_of(part for part in conjuncts(path) if part.variables.isdisjoint(tensor.formula.reduce_axes))
            yield from _reads(tensor.formula.body, tensor.reads, kept, seen)
        else:
            yield node, reads[node], path


def _escape(index: Expr, size: Expr, path: Expr) -> str | None:
    """How the index leaves the range, or None if trying every point shows that it never does."""
    from kernelgen.compute.evaluator import first_point

    related = set(index.variables | size.variables)
    known = [part for part in conjuncts(path) if not part.buffers and not is_carried(part)]
    for _ in known:
        related.update(*(part.variables for part in known if part.variables & related))
    axes = sorted(related, key=lambda var: var.name)
    if index.buffers or is_carried(index):
        return "it comes from data; clamp it with kg.minimum and kg.maximum, or test it with kg.where"
    if math.prod(var.extent for var in axes) > _TRIED_POINTS:
        low, high = NO_FACTS.assuming(path).bounds(index)
        return f"it may run from {low} to {high}; guard it with kg.where"
    # Built as it stands, since the simplifier would take it for granted.
    known += [Op("ge", (var, const(var.least)), BOOL) for var in axes if isinstance(var, Size)]
    found = first_point(index, size, all_of(part for part in known if part.variables & related), axes)
    if found is None:
        return None
    place = ", ".join(f"{given_name(var.name) or var.name} = {at}" for var, at in zip(axes, found[1], strict=True))
    return f"it is {found[0]}{f' at {place}' * bool(place)}; guard it with kg.where"


def check_formula(value: Value, axes: Sequence[Var], of: str) -> None:
    if stray := sorted(given_name(var.name) for var in value.node.variables - {*axes, *sizes_in(value.node)}):
        raise DefinitionError(f"{of} uses the axis {stray[0]!r} outside kg.sum, kg.max or kg.min over it")
    for element, read, path in _reads(value.node, value.reads, TRUE, set()):
        if read.place is None:
            continue
        path = all_of([path, in_range(element.variables | path.variables)])
        facts = NO_FACTS.assuming(path)
        if path is negation(TRUE) or within(element.buffer, element.indices, facts) is TRUE:
            continue
        for dimension, (index, size) in enumerate(zip(element.indices, element.buffer.actual_shape, strict=True)):
            is_proven = all_of([at_most(0, index, facts), below(index, size, facts)]) is TRUE
            if not is_proven and (escape := _escape(index, size, path)):
                raise DefinitionError(
                    f"index {dimension} of {read.tensor} can go out of its bounds, 0 to {size - 1}: {escape}",
                    read.place,
                )

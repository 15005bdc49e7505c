"""A reduction over all terms up to an index, or from one on, becomes a scan. As written it would be quadratic."""

from collections.abc import Collection, Iterator

from kernelgen.compute.operator import Formula, unused
from kernelgen.expr.conditions import all_of, at_most, conjuncts, excess, in_range, negation
from kernelgen.expr.dtypes import identity_of
from kernelgen.expr.facts import NO_FACTS
from kernelgen.expr.nodes import TRUE, ZERO, Expr, Op, Var, buffer_over, const, length_of, load, sizes_in, stride_of
from kernelgen.expr.simplify import kept_in_bounds, make, minimum, select, simplify, substitute


def _scanned(formula: Formula, k: Var, term: Expr, last: Expr, taken: Collection[str]) -> list[Formula]:
    """For terms from 0 to `last`."""
    assert formula.reducer is not None
    identity = const(identity_of(formula.reducer, term.dtype), term.dtype)
    if last in formula.axes and length_of(last) is length_of(k):
        along, term = last, substitute(term, {k: last})
    else:
        along = k
    body = make(formula.reducer, Op("previous", (identity, along), term.dtype), kept_in_bounds(term))
    if along is last:
        return [Formula(formula.buffer, formula.axes, body, "scan")]
    # It takes the place of the axis that bounds it, so that it runs through memory as the result does.
    axes = tuple(dict.fromkeys(k if axis in last.variables else axis for axis in formula.axes))
    running = buffer_over(unused("scan", taken), term.dtype, axes)
    at = [minimum(last, length_of(k) - 1) if axis is k else axis if axis.extent > 1 else ZERO for axis in axes]
    result = select(at_most(0, last), load(running, at), identity)
    return [Formula(running, axes, body, "scan"), Formula(formula.buffer, formula.axes, result)]


def _orders(k: Var, over: Expr) -> Iterator[tuple[Expr, Expr]]:
    """The ways to count the terms for which `over` is 0 or less: what `k` then is, and the last count."""
    top, end = length_of(k) - 1, substitute(over, {k: ZERO})
    if stride_of(over, k) == -1:
        yield top - k, top - end
    elif stride_of(over, k) == 1:
        yield k, -end
        if simplify(at_most(-end, top), NO_FACTS.assuming(in_range(end.variables))) is TRUE:
            yield -end - k, -end  # as for x[i + k], which then no longer depends on i


def as_scan(formula: Formula, taken: Collection[str]) -> list[Formula]:
    """The formulas that take its place. A new tensor has none of the `taken` names."""
    match formula:
        case Formula(_, _, Op("select", (test, a, b)), "add" | "max" | "min" as reducer, (k,)) if (
            identity := const(identity_of(reducer, a.dtype), a.dtype)
        ) in (a, b):
            parts, term = (conjuncts(test), a) if b is identity else (conjuncts(negation(test)), b)
            for part in parts:
                if part.buffers or (over := excess(part)) is None:
                    continue
                rest, bounding = (
                    select(all_of(set(parts) - {part}), term, identity),
                    over.variables - {k, *sizes_in(over)},
                )
                for at, last in _orders(k, over) if bounding else ():
                    if bounding.isdisjoint((counted := substitute(rest, {k: at})).variables):
                        return _scanned(formula, k, counted, last, taken)
    return [formula]

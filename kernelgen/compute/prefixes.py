"""A reduction over all terms up to an index, or from one on, becomes a scan. As written it would be quadratic."""

from collections.abc import Collection

from kernelgen.compute.operator import Formula, unused
from kernelgen.expr.conditions import all_of, at_most, conjuncts, excess
from kernelgen.expr.dtypes import identity_of
from kernelgen.expr.nodes import ZERO, Expr, Op, Var, buffer_over, const, length_of, load, sizes_in, stride_of
from kernelgen.expr.simplify import kept_in_bounds, make, minimum, select, substitute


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


def as_scan(formula: Formula, taken: Collection[str]) -> list[Formula]:
    """The formulas that take its place. A new tensor has none of the `taken` names."""
    match formula:
        case Formula(_, _, Op("select", (condition, term, other)), "add" | "max" | "min" as reducer, (k,)) if (
            other is const(identity_of(reducer, term.dtype), term.dtype)
        ):
            for part in conjuncts(condition):
                over, rest = excess(part), select(all_of(set(conjuncts(condition)) - {part}), term, other)
                if over is None or part.buffers or (stride := stride_of(over, k)) not in (1, -1):
                    continue
                if (bounding := over.variables - {k, *sizes_in(over)}) and bounding.isdisjoint(rest.variables):
                    backwards = {k: length_of(k) - 1 - k} if stride == -1 else {}
                    return _scanned(formula, k, substitute(rest, backwards), k - substitute(over, backwards), taken)
    return [formula]

"""What becomes of an index or a condition when some of its variables run through their ranges."""

from collections.abc import Sequence
from typing import NamedTuple

from kernelgen.expr.conditions import all_of, any_of, at_most, excess, negation
from kernelgen.expr.division import floordiv, mod
from kernelgen.expr.dtypes import INDEX
from kernelgen.expr.facts import NO_FACTS, Facts
from kernelgen.expr.nodes import FALSE, Const, Expr, Op, Var, const, from_terms, separate, stride_of, terms_of
from kernelgen.expr.simplify import maximum, minimum


class Window(NamedTuple):
    """The `size` consecutive values that an index covers. `start` holds none of the running variables."""

    start: Expr
    size: int


def _fixed(index: Expr, facts: Facts) -> Window:
    low, high = facts.bounds(index)
    return Window(const(low), max(1, high - low + 1))


def _phase(start: Expr, divisor: int) -> int:
    """The most by which it can lie past a multiple."""
    return NO_FACTS.bounds(mod(start, divisor)).high


def _of_term(term: Expr, running: frozenset[Var], facts: Facts) -> Window:
    moving = None
    match term:
        case Op("floordiv" | "mod", (inner, Const(divisor))):
            start, size = window(inner, running, facts)
            reach = _phase(start, divisor) + size - 1
            if term.name == "floordiv":
                moving = Window(floordiv(start, divisor), reach // divisor + 1)
            elif reach < divisor:
                moving = Window(mod(start, divisor), size)
        case Op("min" | "max"):
            each = [window(arg, running, facts) for arg in term.args]
            pick = minimum if term.name == "min" else maximum
            moving = Window(pick(*(one.start for one in each)), max(one.size for one in each))
    fixed = _fixed(term, facts)
    return moving if moving and moving.size < fixed.size else fixed


def window(index: Expr, running: frozenset[Var], facts: Facts) -> Window:
    """One that holds every value that the index takes where the facts hold."""
    terms, constant = terms_of(index)
    inner = {t: terms.pop(t) for t in list(terms) if t.buffers or (t.variables and t.variables <= running)}
    mixed = {term: terms.pop(term) for term in list(terms) if term.variables & running}
    start, size = _fixed(from_terms(inner, constant), facts)
    for term, factor in mixed.items():
        part = _of_term(term, running, facts)
        start += (part.start + (part.size - 1) * (factor < 0)) * factor
        size += (part.size - 1) * abs(factor)
    return Window(start + from_terms(terms), size)


def union(windows: Sequence[Window]) -> Window | None:
    """None if they drift apart."""
    start = minimum(*(each.start for each in windows))
    size = 0
    for each in windows:
        gaps = [NO_FACTS.bounds(each.start - other.start) for other in windows]
        if any(gap.size > 2 * max(one.size for one in windows) + 2 for gap in gaps):
            return None
        size = max(size, each.size + max(gap.high for gap in gaps))
    return Window(start, size)


def always(condition: Expr, running: frozenset[Var], facts: Facts = NO_FACTS) -> Expr:
    """A condition without the running variables, under which this one holds for all of their values."""
    if condition.buffers:
        return FALSE
    if condition.variables.isdisjoint(running):
        return condition
    if (over := excess(condition)) is not None:
        start, size = window(over, running, facts)
        return at_most(start + size - 1, 0)
    match condition:
        case Op("and" | "or"):
            join = all_of if condition.name == "and" else any_of
            return join(always(part, running, facts) for part in condition.args)
        case Op("ne", (form, bound)) if form.dtype == INDEX and separate(form, running)[1].variables:
            return always(any_of([at_most(form, bound - 1), at_most(bound + 1, form)]), running, facts)
    return FALSE


def sometimes(condition: Expr, running: frozenset[Var], facts: Facts = NO_FACTS) -> Expr:
    """A condition without the running variables, without which this one holds for none of their values."""
    return negation(always(negation(condition), running, facts))


def limit_on(condition: Expr, var: Var) -> tuple[bool, Expr] | None:
    """Whether it bounds the variable from above, and the `stop` or the `start` that says the same."""
    over = excess(condition)
    if over is None or condition.buffers or not (stride := stride_of(over, var)):
        return None
    rest = over - var * stride
    return (True, floordiv(-rest, stride) + 1) if stride > 0 else (False, floordiv(rest - stride - 1, -stride))

"""Comparisons and logic.

A comparison of indices has one form: a sum without a constant, whose factors have no common divisor and of which
the first is positive, then `le`, `ge`, `eq` or `ne`, and a constant. So equal conditions are found to be equal.
"""

import math
from collections.abc import Iterable

from kernelgen.expr.division import digits
from kernelgen.expr.dtypes import BOOL, INDEX
from kernelgen.expr.facts import NO_FACTS, Facts
from kernelgen.expr.nodes import (
    FALSE,
    TRUE,
    Bounded,
    Buffer,
    Const,
    Expr,
    Index,
    Op,
    Var,
    as_expr,
    const,
    from_terms,
    operands_of,
    remembered,
    terms_of,
)


def conjuncts(condition: Expr) -> tuple[Expr, ...]:
    return () if condition is TRUE else operands_of(condition, "and")


def _joined(name: str, conditions: Iterable[Expr], neutral: Expr, decisive: Expr) -> Expr:
    parts = {part for condition in conditions for part in operands_of(condition, name)} - {neutral}
    if decisive in parts:
        return decisive

    ordered = sorted(parts, key=lambda part: part.rank)
    return Op(name, tuple(ordered), BOOL) if len(parts) > 1 else ordered[0] if parts else neutral


def all_of(conditions: Iterable[Expr]) -> Expr:
    return _joined("and", conditions, TRUE, FALSE)


def any_of(conditions: Iterable[Expr]) -> Expr:
    return _joined("or", conditions, FALSE, TRUE)


def negation(condition: Expr) -> Expr:
    match condition:
        case Const():
            return const(not condition.value, BOOL)
        case Op("not", (inner,)):
            return inner
        case Op("and" | "or"):
            return (any_of if condition.name == "and" else all_of)(map(negation, condition.args))
        case Op("eq" | "ne"):
            return Op("ne" if condition.name == "eq" else "eq", condition.args, BOOL)
        case Op("le", (form, Const(bound))) if form.dtype == INDEX:
            return Op("ge", (form, const(bound + 1)), BOOL)
        case Op("ge", (form, Const(bound))) if form.dtype == INDEX:
            return Op("le", (form, const(bound - 1)), BOOL)
    return Op("not", (condition,), BOOL)  # with a NaN, neither a < b nor a >= b holds


def excess(condition: Expr) -> Expr | None:
    """For an inequality of indices, what is at most 0 just where it holds."""
    match condition:
        case Op("le" | "ge", (form, bound)) if form.dtype == INDEX:
            return form - bound if condition.name == "le" else bound - form
    return None


@remembered
def at_most(a: Index, b: Index, facts: Facts = NO_FACTS) -> Expr:
    over = as_expr(a) - b
    low, high = facts.bounds(over)
    if high <= 0 or low > 0:
        return const(high <= 0, BOOL)
    terms, constant = terms_of(over)
    for unit, coarse, fine in digits(over):
        least, most = facts.bounds(fine)
        if -least // unit == -most // unit:
            return at_most(coarse, -least // unit, facts)
    for term, factor in terms.items():
        rest = over - term * factor
        match term:
            case Op("min" | "max") if len(terms) <= 4:
                join = all_of if (term.name == "max") == (factor > 0) else any_of
                return join(at_most(rest + arg * factor, 0, facts) for arg in term.args)
            case Op("floordiv", (inner, Const(divisor))) if abs(factor) == 1 and _is_plain(rest):
                return at_most(rest * divisor + inner * factor, (divisor - 1) * (factor > 0), facts)
    if next(iter(terms.values())) > 0:
        return Op("le", (from_terms(terms), const(-constant)), BOOL)
    return Op("ge", (-from_terms(terms), const(constant)), BOOL)


def _is_plain(index: Expr) -> bool:
    return not any(isinstance(term, Op) for term in terms_of(index)[0])


def below(a: Index, b: Index, facts: Facts = NO_FACTS) -> Expr:
    return at_most(a, as_expr(b) - 1, facts)


def equal(a: Index, b: Index, facts: Facts = NO_FACTS) -> Expr:
    difference = as_expr(a) - b
    low, high = facts.bounds(difference)
    if low >= 0 or high <= 0:
        return all_of([at_most(difference, 0, facts), at_most(0, difference, facts)])
    terms, constant = terms_of(difference)
    unit = math.gcd(*terms.values()) * (1 if next(iter(terms.values())) > 0 else -1)
    if constant % unit:
        return FALSE
    form = from_terms({term: factor // unit for term, factor in terms.items()})
    return Op("eq", (form, const(-constant // unit)), BOOL)


def in_range(axes: Iterable[Var]) -> Expr:
    """That each axis is below its run-time length."""
    return all_of(below(axis, axis.length) for axis in axes if isinstance(axis, Bounded))


def within(buffer: Buffer, indices: Iterable[Expr], facts: Facts = NO_FACTS) -> Expr:
    """Whether the indices name one of its elements."""
    pairs = zip(indices, buffer.actual_shape, strict=True)
    return all_of(part for at, size in pairs for part in (at_most(0, at, facts), below(at, size, facts)))

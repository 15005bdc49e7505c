"""Algebra for run-time lengths, which may be multiplied and divided by one another."""

import collections
import functools
import math

from kernelgen.expr.division import floordiv
from kernelgen.expr.dtypes import INDEX
from kernelgen.expr.facts import NO_FACTS
from kernelgen.expr.nodes import Const, Expr, Index, Op, Sum, Var, as_expr, axis_of, const, from_terms, terms_of

Polynomial = dict[tuple[Expr, ...], int]  # each product of terms, with its coefficient


def axis_for(name: str, length: Index) -> Var:
    """One whose length is 0 or 1 gets an extent of 2, since an axis of extent 1 has no loop."""
    length = as_expr(length)
    low, high = NO_FACTS.bounds(length)
    return axis_of(name, max(high, 2) if low < high else high, length)


def _factors(index: Index) -> tuple[int, list[Expr]]:
    terms, constant = terms_of(index)
    if not terms:
        return constant, []
    unit = next(iter(terms.values())) if len(terms) == 1 and not constant else math.gcd(constant, *terms.values())
    rest = from_terms({term: factor // unit for term, factor in terms.items()}, constant // unit)
    if isinstance(rest, Op) and rest.name == "mul":
        (a, first), (b, second) = map(_factors, rest.args)
        return unit * a * b, first + second
    return unit, [rest]


def product(*indices: Index) -> Expr:
    """In one form, whatever the order of the factors."""
    parts = list(map(_factors, indices))
    factors = sorted((each for _, its in parts for each in its), key=lambda each: each.rank) or [const(1)]
    return functools.reduce(lambda a, b: Op("mul", (a, b), INDEX), factors) * math.prod(unit for unit, _ in parts)


def cancelled(dividend: Index, divisor: Index) -> tuple[Expr, Expr]:
    """Both, without the factors that they share."""
    (a, above), (b, below) = _factors(dividend), _factors(divisor)
    top, bottom, unit = collections.Counter(above), collections.Counter(below), math.gcd(a, b) * (-1 if b < 0 else 1)
    return product(a // unit, *(top - bottom).elements()), product(b // unit, *(bottom - top).elements())


def quotient(dividend: Index, divisor: Index) -> Expr:
    """Rounded down. The divisor is not 0."""
    top, bottom = cancelled(dividend, divisor)
    return floordiv(top, bottom.value) if isinstance(bottom, Const) else Op("floordiv", (top, bottom), INDEX)


@functools.lru_cache(4096)
def expanded(index: Expr) -> Polynomial:
    """With all products multiplied out, and remainders written by their quotients, so that equal indices meet."""
    total: collections.Counter[tuple[Expr, ...]] = collections.Counter()
    match index:
        case Const():
            total[()] = index.value
        case Sum():
            total[()] = index.constant
            for term, factor in index.terms:
                total.update({its: times * factor for its, times in expanded(term).items()})
        case Op("mul", (a, b)):
            for first, m in expanded(a).items():
                for second, n in expanded(b).items():
                    total[tuple(sorted(first + second, key=lambda each: each.rank))] += m * n
        case Op("mod", (a, Const(divisor))) if divisor > 0:
            return expanded(a - floordiv(a, divisor) * divisor)
        case Op("mod", (a, b)):
            return expanded(a - Op("mul", (Op("floordiv", (a, b), INDEX), b), INDEX))
        case _:
            total[(index,)] = 1
    return {term: times for term, times in total.items() if times}

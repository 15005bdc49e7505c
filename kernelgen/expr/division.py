"""Floor division and modulo of indices."""

import math
from collections.abc import Iterator

from kernelgen.expr.dtypes import INDEX
from kernelgen.expr.facts import NO_FACTS, Facts
from kernelgen.expr.nodes import Const, Expr, Op, Sum, const, from_terms, remembered, terms_of, weighted


def digits(index: Expr, base: int = 0) -> Iterator[tuple[int, Expr, Expr]]:
    """The ways to write it as `unit * high + low`, for units that divide `base`, the greatest first."""
    terms, constant = terms_of(index)
    unit, tried = base, base
    for factor in terms.values():  # the greatest first
        if (unit := math.gcd(unit, factor)) == 1:
            return
        if unit != tried:
            high = {term: its // unit for term, its in terms.items() if its % unit == 0}
            low = {term: its for term, its in terms.items() if its % unit}
            yield (tried := unit), from_terms(high), from_terms(low, constant)


def _multiples_apart(index: Expr, divisor: int) -> tuple[Expr, Expr]:
    terms, constant = terms_of(index)
    whole = {term: terms.pop(term) // divisor for term in list(terms) if terms[term] % divisor == 0}
    return from_terms(whole, constant // divisor), from_terms(terms, constant % divisor)


def _known_quotient(index: Expr, divisor: int, facts: Facts) -> int | None:
    low, high = facts.bounds(index)
    return low // divisor if low // divisor == high // divisor else None


@remembered
def floordiv(index: Expr, divisor: int, facts: Facts = NO_FACTS) -> Expr:
    """The divisor is positive."""
    if (known := _known_quotient(index, divisor, facts)) is not None:
        return const(known)
    whole, rest = _multiples_apart(index, divisor)
    if (known := _known_quotient(rest, divisor, facts)) is not None:
        return whole + known
    for unit, high, low in digits(rest, divisor):
        if (carry := _known_quotient(low, unit, facts)) is not None:
            return whole + floordiv(high + carry, divisor // unit, facts)
    constant = terms_of(rest)[1]
    match rest - constant:
        case Op("floordiv", (inner, Const(first))):
            return whole + floordiv(inner + constant * first, first * divisor, facts)
        case Op("mod", (inner, Const(modulus))) if modulus % divisor == 0 and not constant:
            return whole + mod(floordiv(inner, divisor, facts), modulus // divisor, facts)
    return whole + Op("floordiv", (rest, const(divisor)), INDEX)


@remembered
def mod(index: Expr, divisor: int, facts: Facts = NO_FACTS) -> Expr:
    """The divisor is positive."""
    _, rest = _multiples_apart(index, divisor)
    for dividend in (index, rest):
        if (known := _known_quotient(dividend, divisor, facts)) is not None:
            return dividend - known * divisor
    for unit, high, low in digits(rest, divisor):
        if (carry := _known_quotient(low, unit, facts)) is not None:
            return mod(high + carry, divisor // unit, facts) * unit + low - carry * unit
    for term, factor in terms_of(rest)[0].items():
        match term:
            case Op("mod", (inner, Const(modulus))) if modulus * factor % divisor == 0:
                return mod(rest + (inner - term) * factor, divisor, facts)
    return Op("mod", (rest, const(divisor)), INDEX)


def _divisions(index: Expr) -> int:
    return sum(isinstance(term, Op) and term.name in ("floordiv", "mod") for term in terms_of(index)[0])


def _joinings(index: Sum, facts: Facts) -> Iterator[Expr]:
    """The same, with a remainder and what lies above it as one: the whole quotient, or its lowest digit."""
    for term, factor in index.terms:
        match term:
            case Op("mod", (inner, Const(divisor))):
                quotient = floordiv(inner, divisor, facts)
                yield weighted([(index, 1), (term, -factor), (inner, factor), (quotient, -factor * divisor)])
                for digit in (each for each, its in index.terms if its == factor * divisor):
                    match digit:
                        case Op("mod", (_, Const(base))) if digit is mod(quotient, base, facts):
                            both = mod(inner, base * divisor, facts)
                            yield weighted([(index, 1), (term, -factor), (digit, -factor * divisor), (both, factor)])


def _undivided(index: Sum, facts: Facts) -> Iterator[Expr]:
    """The same, with a dividend in place of both its quotient and its remainder. It may hold divisions of its own."""
    for term, factor in index.terms:
        match term:
            case Op("floordiv", (inner, Const(divisor))) if factor % divisor == 0:
                rest = index - (term * divisor + mod(inner, divisor, facts)) * (factor // divisor)
                if _divisions(rest) <= _divisions(index) - 2:
                    yield rest + inner * (factor // divisor)


@remembered
def recombined(index: Expr, facts: Facts) -> Expr:
    """Puts `x // c * c + x % c` together again, as a split of a fused loop needs."""
    if not isinstance(index, Sum) or (before := _divisions(index)) < 2:
        return index
    joined = next((each for each in _joinings(index, facts) if _divisions(each) < before), None)
    joined = joined or next(_undivided(index, facts), None)
    return index if joined is None else recombined(joined, facts)

"""Finds the keys that a mask hides from a softmax, as a condition on indices."""

import math
from collections.abc import Collection

import numpy as np

from kernelgen.compute.evaluator import values_of
from kernelgen.expr.conditions import all_of, any_of, conjuncts, negation
from kernelgen.expr.dtypes import BOOL, FLOATS, INDEX, NARROW_FLOATS, QUARTERS
from kernelgen.expr.facts import NO_FACTS
from kernelgen.expr.nodes import Const, Expr, Load, Op, const, loads_in, walk
from kernelgen.expr.simplify import COMPARISONS, make, rebuild, select

FAINT = -1e9  # a score so low that, beside any usual one, it has no weight
_ABSORBING = -1e30  # so low that adding a score leaves it as it is
_EXACT = 2**24  # up to which all of these types hold every integer
_WIDE = (INDEX, "int32", "int64", "float32", "float64")


def _as_index(node: Expr) -> Expr | None:
    """What integer data is, if it only counts positions, as an exporter's `Range` does."""
    found = None
    match node:
        case _ if node.dtype == INDEX or node.dtype not in _WIDE:
            return node if node.dtype == INDEX else None
        case Const(value) if math.isfinite(value) and value == int(value):
            found = const(value)
        case Op("cast", (inner,)):
            return _as_index(inner) if inner.dtype != INDEX or _is_small(inner) else None
        case Op("add" | "sub" | "mul" | "neg", args) if not node.buffers:
            indices = [index for index in map(_as_index, args) if index is not None]
            return index if len(indices) == len(args) and _is_small(index := make(node.name, *indices)) else None
    return found if found is not None and _is_small(found) else None


def _is_small(index: Expr) -> bool:
    return max(map(abs, NO_FACTS.bounds(index))) <= _EXACT


def _folded(node: Op) -> Expr:
    """An operation on constants and on a choice between constants becomes such a choice."""
    moving = {arg for arg in node.args if not isinstance(arg, Const)}
    if node.dtype in NARROW_FLOATS or node.dtype == INDEX or node.name == "select":
        return node
    match list(moving):
        case [Op("select", (test, Const() as a, Const() as b)) as choice]:
            with np.errstate(all="ignore"):
                sides = [rebuild(node, [side if arg is choice else arg for arg in node.args]) for side in (a, b)]
                yes, no = (const(values_of(side, {}, {}).item(), node.dtype) for side in sides)
            if node.dtype == BOOL:
                return any_of([all_of([test, yes]), all_of([negation(test), no])]) if yes is not no else yes
            return select(test, yes, no)
    return node


def with_index_conditions(expr: Expr) -> Expr:
    """A mask that is written as tensors of flags and of positions becomes comparisons of indices."""
    done: dict[Expr, Expr] = {}
    for old in walk(expr):
        done[old] = node = rebuild(old, [done[child] for child in old.children])
        if isinstance(node, Op):
            indices = (
                [index for index in map(_as_index, node.args) if index is not None] if node.name in COMPARISONS else []
            )
            done[old] = make(node.name, *indices) if len(indices) == 2 else _folded(node)
    return done[expr]


def peeled(expr: Expr, otherwise: float) -> tuple[set[Expr], Expr]:
    """The conditions without which it is `otherwise`, and what it is with them."""
    match expr:
        case Op("select", (test, a, b)) if const(otherwise, expr.dtype) in (a, b):
            is_first = b is const(otherwise, expr.dtype)
            conditions, rest = peeled(a if is_first else b, otherwise)
            return {*conjuncts(test if is_first else negation(test)), *conditions}, rest
        case Op("cast", (inner,)) if {expr.dtype, inner.dtype} <= {*FLOATS} - {*QUARTERS}:
            conditions, rest = peeled(inner, otherwise)
            return conditions, rebuild(expr, [rest])
    return set(), expr


def seen_if(score: Expr, floor: float) -> set[Expr]:
    """Conditions on indices, without any of which the score is `floor` or less, or has that added to it."""
    match score:
        case Op("select", (test, a, b)):
            for condition, kept, other in ((test, a, b), (negation(test), b, a)):
                if isinstance(other, Const) and other.value <= floor:
                    return {part for part in conjuncts(condition) if not part.buffers} | seen_if(kept, floor)
        case Op("add", (a, b)):
            return seen_if(a, floor) | seen_if(b, floor)
        case Op("mul", (inner, Const(factor))) | Op("mul", (Const(factor), inner)) if factor > 0:
            return seen_if(inner, floor / factor)
        case Op("div", (inner, Const(divisor))) if divisor > 0:
            return seen_if(inner, floor * divisor)
        case Op("cast", (inner,)) if inner.dtype in FLOATS and not inner.dtype.startswith("float8"):
            return seen_if(inner, floor)
    return set()


def hardened(score: Expr, products: Collection[Load]) -> Expr | None:
    """With minus infinity for the one finite number that its mask gives every hidden key, if there is such a number.

    A softmax then differs only in a row that sees no key, whose weights were all equal.
    """
    floors: set[float] = set()

    def is_masking(node: Expr) -> bool:
        return any(isinstance(each, Const) and each.dtype in FLOATS and each.value <= FAINT for each in walk(node))

    def visit(node: Expr, floor: float) -> Expr | None:
        match node:
            case Const(value) if value <= floor:
                floors.add(value)
                return const(-math.inf, node.dtype)
            case _ if not is_masking(node):
                return node if set(loads_in(node)) <= set(products) else None
            case Op("select", (test, a, b)):
                first, second = visit(a, floor), visit(b, floor)
                return first and second and select(test, first, second)
            case Op("add", (a, b)) if not (is_masking(a) and is_masking(b)):
                first, second = visit(a, _ABSORBING), visit(b, _ABSORBING)
                return first and second and make("add", first, second)
        return None

    found = visit(score, FAINT)
    return found if len(floors) == 1 and math.isfinite(min(floors)) else None

"""Interval arithmetic on expressions, which rules out a partial config before the rest of it is chosen."""

import ast
import math
from collections.abc import Mapping

from farm.search.expression import CONSTANTS

Interval = tuple[float, float]

ANYTHING: Interval = (-math.inf, math.inf)
_FALSE: Interval = (0, 0)
_TRUE: Interval = (1, 1)
_EITHER: Interval = (0, 1)


def may_hold(node: ast.expr, ranges: Mapping[str, Interval]) -> bool:
    """False only if the expression is false, or undefined, for all values in `ranges`."""
    try:
        return bounds(node, ranges) != _FALSE
    except OverflowError:
        return True


def must_hold(node: ast.expr, ranges: Mapping[str, Interval]) -> bool:
    """True only if the expression is true, or undefined, for all values in `ranges`."""
    return not may_hold(ast.UnaryOp(ast.Not(), node), ranges)


def _truth(value: Interval) -> Interval:
    return _FALSE if value == _FALSE else _TRUE if value[0] > 0 or value[1] < 0 else _EITHER


def _hull(*intervals: Interval) -> Interval:
    return min(low for low, _ in intervals), max(high for _, high in intervals)


def _binary(op: ast.operator, left: Interval, right: Interval) -> Interval:
    if any(abs(end) == math.inf for end in (*left, *right)):
        return ANYTHING
    corners = [(a, b) for a in left for b in right]
    match op:
        case ast.Add():
            values = [a + b for a, b in corners]
        case ast.Sub():
            values = [a - b for a, b in corners]
        case ast.Mult():
            values = [a * b for a, b in corners]
        case ast.Div() if _truth(right) == _TRUE:
            values = [a / b for a, b in corners]
        case ast.FloorDiv() if _truth(right) == _TRUE:
            values = [a // b for a, b in corners]
        case ast.Mod() if right[0] > 0:
            values = [0, right[1]]
        case _:
            return ANYTHING
    return min(values), max(values)


def _compare(op: ast.cmpop, left: Interval, right: Interval) -> Interval:
    match op:
        case ast.Gt():
            return _compare(ast.Lt(), right, left)
        case ast.GtE():
            return _compare(ast.LtE(), right, left)
        case ast.Lt():
            return _TRUE if left[1] < right[0] else _FALSE if left[0] >= right[1] else _EITHER
        case ast.LtE():
            return _TRUE if left[1] <= right[0] else _FALSE if left[0] > right[1] else _EITHER
        case ast.Eq() | ast.NotEq():
            apart, same = left[1] < right[0] or right[1] < left[0], left[0] == left[1] == right[0] == right[1]
            return _EITHER if not (apart or same) else _TRUE if same == isinstance(op, ast.Eq) else _FALSE
    return _EITHER


def _short_circuit(values: list[Interval], stop_on: Interval) -> Interval:
    """`and` and `or` yield one of their operands: the first whose truth is `stop_on`, or else the last."""
    possible = []
    for value in values[:-1]:
        if _truth(value) in (stop_on, _EITHER):
            possible.append(value if stop_on == _TRUE else _FALSE)
        if _truth(value) == stop_on:
            return _hull(*possible)
    return _hull(*possible, values[-1])


def bounds(node: ast.expr, ranges: Mapping[str, Interval]) -> Interval:
    """An interval that holds every value of the expression. A string's interval is ANYTHING."""
    match node:
        case ast.Constant(value=int() | float() as value):
            return value, value
        case ast.Name(id=name):
            return (CONSTANTS[name],) * 2 if name in CONSTANTS else ranges[name]
        case ast.BinOp():
            return _binary(node.op, bounds(node.left, ranges), bounds(node.right, ranges))
        case ast.UnaryOp(op=ast.USub()):
            low, high = bounds(node.operand, ranges)
            return -high, -low
        case ast.UnaryOp(op=ast.Not()):
            low, high = _truth(bounds(node.operand, ranges))
            return 1 - high, 1 - low
        case ast.BoolOp():
            values = [bounds(value, ranges) for value in node.values]
            return _short_circuit(values, _TRUE if isinstance(node.op, ast.Or) else _FALSE)
        case ast.IfExp():
            return _hull(bounds(node.body, ranges), bounds(node.orelse, ranges))
        case ast.Compare():
            sides = [bounds(side, ranges) for side in (node.left, *node.comparators)]
            lows, highs = zip(*map(_compare, node.ops, sides, sides[1:]), strict=True)
            return min(lows), min(highs)
        case ast.Call(func=ast.Name(id="min" | "max" as name)):
            lows, highs = zip(*(bounds(argument, ranges) for argument in node.args), strict=True)
            return (min(lows), min(highs)) if name == "min" else (max(lows), max(highs))
        case ast.Call(func=ast.Name(id="ceil_div"), args=[dividend, divisor]):
            low, high = bounds(dividend, ranges)
            low, high = _binary(ast.FloorDiv(), (-high, -low), bounds(divisor, ranges))
            return -high, -low
    return ANYTHING

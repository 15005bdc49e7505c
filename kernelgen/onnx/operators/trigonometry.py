"""The circular and hyperbolic functions and their inverses, composed of those that formulas have."""

import math
from collections.abc import Callable, Mapping

import kernelgen as kg
from kernelgen.compute.value import Value
from kernelgen.onnx.calls import Rule
from kernelgen.onnx.operands import mapped
from kernelgen.onnx.operators.numerics import expm1, log1p

_LARGE = 2.0**28  # from there on, x² + 1 is x² in any dtype


def _odd(x: Value, size: Value) -> Value:
    return kg.where(x < 0, -size, kg.where(x == 0, x, size))


def _atan(x: Value) -> Value:
    """The angle is halved twice, to below 0.2, where Taylor's series is short."""
    is_steep = kg.abs(x) > 1
    t = kg.where(is_steep, 1 / kg.abs(x), kg.abs(x))
    shrink = 1 + kg.sqrt(1 + t * t)
    shrink = shrink + kg.sqrt(shrink * shrink + t * t)
    square, series = (t / shrink) ** 2, 0 * t
    for term in reversed(range(12 if x.dtype == "float64" else 6)):
        series = 1 / (2 * term + 1) - square * series
    angle = t * (4 / shrink * series)
    return _odd(x, kg.where(is_steep, math.pi / 2 - angle, angle))


def _half_exp(x: Value) -> Value:
    """It overflows no sooner than its value does."""
    root = kg.exp(x / 2)
    return root / 2 * root


def _asinh(x: Value) -> Value:
    a = kg.abs(x)
    return _odd(x, kg.where(a > _LARGE, kg.log(a) + math.log(2), log1p(a + a * a / (1 + kg.sqrt(1 + a * a)))))


def _acosh(x: Value) -> Value:
    return kg.where(x > _LARGE, kg.log(x) + math.log(2), log1p(x - 1 + kg.sqrt(x - 1) * kg.sqrt(x + 1)))


def _log1p(x: Value) -> Value:
    return kg.where(x == math.inf, x, log1p(x))


_FUNCTIONS: Mapping[str, Callable[[Value], Value]] = {
    "Sin": kg.sin,
    "Cos": kg.cos,
    "Tan": lambda x: kg.sin(x) / kg.cos(x),
    "Asin": lambda x: _atan(x / kg.sqrt((1 - x) * (1 + x))),
    "Acos": lambda x: 2 * _atan(kg.sqrt(1 - x) / kg.sqrt(1 + x)),
    "Atan": _atan,
    "Sinh": lambda x: _odd(x, -expm1(-2 * kg.abs(x)) * _half_exp(kg.abs(x))),
    "Cosh": lambda x: _half_exp(x) + _half_exp(-x),
    "Asinh": _asinh,
    "Acosh": _acosh,
    "Atanh": lambda x: (log1p(x) - log1p(-x)) / 2,
    "Expm1": lambda x: kg.where(x > 0, -expm1(-x) * kg.exp(x), expm1(x)),
    "Log1p": _log1p,
}


def _rule(function: Callable[[Value], Value]) -> Rule:
    return Rule(lambda call: mapped(function, call[0]))


RULES: Mapping[str, Rule] = {op: _rule(function) for op, function in _FUNCTIONS.items()}

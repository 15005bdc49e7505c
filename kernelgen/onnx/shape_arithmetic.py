"""Works out the nodes that compute shapes, where those follow symbolic dimensions.

Such a tensor is a small array of integers and `Dim`s, which are 0 or 1 for a condition, or `Ratio`s for floats.
"""

import functools
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from fractions import Fraction
from typing import Any

import numpy as np

from kernelgen.expr.dtypes import BOOL, FLOATS
from kernelgen.graph.dims import Ratio, are_equal, choice, is_fixed, larger, smaller
from kernelgen.graph.nodes import Node
from kernelgen.onnx.calls import Array

MAX_ELEMENTS = 64
# They only move the elements of their first input, or for Concat of all.
MOVES = "Identity Reshape Flatten Squeeze Unsqueeze Transpose Concat Split Slice Expand Tile Gather".split()
MOVES += "GatherElements GatherND".split()
_EXACT_DIGITS = 1 << 10  # a float with a larger denominator would round its products with sizes
_WIDE = ("int32", "int64")


class _Unknown(Exception):
    """The result is no expression of sizes, so the node runs with the model."""


def array_of(elements: Sequence[Any], shape: Sequence[int]) -> Array:
    array = np.empty(len(elements), object)
    for at, element in enumerate(elements):
        array[at] = element
    return array.reshape(shape)


def elements_of(array: Array) -> list[Any]:
    """None stands for a float whose arithmetic is not exact."""

    def exact(number: Any) -> Any:
        if not isinstance(number, float):
            return int(number) if isinstance(number, bool) else number
        is_exact = math.isfinite(number) and (ratio := Fraction(number)).denominator <= _EXACT_DIGITS
        return Ratio(ratio.numerator, ratio.denominator) if is_exact else None

    return list(map(exact, array.ravel().tolist()))


def numbers_of(array: Array) -> list[Any] | None:
    """If no element depends on a size."""
    parts = [(each.numerator, each.denominator) if isinstance(each, Ratio) else (each, 1) for each in array.flat]
    if not all(is_fixed(*each) for each in parts):
        return None
    return [top if bottom == 1 else top / bottom for top, bottom in parts]


def whole(array: Array) -> Array | None:
    """As integers, if its elements are."""
    if any(isinstance(each, Ratio) and each.denominator != 1 for each in array.flat):
        return None
    return array_of([each.numerator if isinstance(each, Ratio) else each for each in array.flat], array.shape)


def _flag(condition: Any) -> Any:
    return choice(condition, 1, 0)


def _truncated(top: int, bottom: int) -> Any:
    if (bottom > 0) is not True:
        raise _Unknown
    return choice(top >= 0, top // bottom, -(-top // bottom))


def _remainder(a: int, b: int, fmod: int) -> Any:
    times = _truncated(a, b)
    return a - b * times if fmod else a % b


def _cast(value: Any, dtype: str) -> Any:
    if dtype in ("float32", "float64"):
        return value if isinstance(value, Ratio) else Ratio(value)
    if isinstance(value, Ratio) and dtype in _WIDE:
        return _truncated(value.numerator, value.denominator)
    if isinstance(value, Ratio) or dtype not in (*_WIDE, BOOL):
        raise _Unknown
    return 1 - _flag(are_equal(value, 0)) if dtype == BOOL else value


def _divided(a: Ratio, b: Ratio) -> Ratio:
    """A rounded quotient is whole just where the exact one is, but it cannot be computed with any further."""
    if (b.numerator > 0) is not True:
        raise _Unknown
    return a / b


def _exact(function: Callable[..., Ratio]) -> Callable[..., Ratio]:
    def apply(*ratios: Ratio) -> Ratio:
        if not all(is_fixed(each.denominator) and each.denominator.bit_count() == 1 for each in ratios):
            raise _Unknown
        return function(*ratios)

    return apply


_OF_INTEGERS: Mapping[str, Callable[..., Any]] = {
    "Add": operator.add,
    "Sub": operator.sub,
    "Mul": operator.mul,
    "Div": _truncated,
    "Neg": operator.neg,
    "Abs": lambda a: larger(a, -a),
    "Min": lambda *values: functools.reduce(smaller, values),
    "Max": lambda *values: functools.reduce(larger, values),
    "Equal": lambda a, b: _flag(are_equal(a, b)),
    "Less": lambda a, b: _flag(a < b),
    "LessOrEqual": lambda a, b: _flag(a <= b),
    "Greater": lambda a, b: _flag(a > b),
    "GreaterOrEqual": lambda a, b: _flag(a >= b),
    "Not": lambda a: 1 - a,
    "And": smaller,
    "Or": larger,
    "Where": lambda test, a, b: choice(test > 0, a, b),
}
_OF_FLOATS: Mapping[str, Callable[..., Any]] = {
    "Add": _exact(operator.add),
    "Sub": _exact(operator.sub),
    "Mul": _exact(operator.mul),
    "Div": _exact(_divided),
    "Floor": lambda a: Ratio(a.floor()),
    "Ceil": lambda a: Ratio(-(-a.numerator // a.denominator)),
}
_REDUCTIONS = {"ReduceProd": "Mul", "ReduceSum": "Add", "ReduceMin": "Min", "ReduceMax": "Max"}


def _function(node: Node, given: str, dtype: str) -> Callable[..., Any] | None:
    if node.op in ("Cast", "CastLike"):
        return lambda value: _cast(value, dtype)
    if given in FLOATS:
        return _OF_FLOATS.get(node.op) if given in ("float32", "float64") else None
    if node.op == "Mod":
        return lambda a, b: _remainder(a, b, node.attributes.get("fmod", 0))
    return _OF_INTEGERS.get(node.op) if given in (*_WIDE, BOOL) else None


def computed(node: Node, inputs: Sequence[Array], given: str, shape: Sequence[int], dtype: str) -> Array | None:
    """The result of an elementwise operator, or of a reduction to one element. `given` is its last input's dtype."""
    try:
        if node.op in _REDUCTIONS and math.prod(shape) == 1 and inputs[0].size and dtype in _WIDE:
            return array_of([functools.reduce(_OF_INTEGERS[_REDUCTIONS[node.op]], elements_of(inputs[0]))], shape)
        if (function := _function(node, given, dtype)) is None:
            return None
        columns = [elements_of(np.broadcast_to(each, shape)) for each in inputs]
        if any(element is None for column in columns for element in column):
            return None
        return array_of(list(map(function, *columns)), shape)
    except _Unknown:
        return None

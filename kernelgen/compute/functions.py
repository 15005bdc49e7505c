"""The functions that a formula may use. They take expressions and Python's numbers."""

from collections.abc import Sequence
from typing import Any

from kernelgen.compute.tensor import Axis, checked_dtype, reduction
from kernelgen.compute.value import Value, alike, arithmetic, condition, derived, logic, power, real, working_type
from kernelgen.expr import simplify
from kernelgen.expr.dtypes import BOOL, FLOATS, INTEGERS, is_integer
from kernelgen.expr.nodes import const


def sum(value: Any, axis: Axis | Sequence[Axis]) -> Value:
    return reduction("add", value, axis)


def max(value: Any, axis: Axis | Sequence[Axis]) -> Value:
    return reduction("max", value, axis)


def min(value: Any, axis: Axis | Sequence[Axis]) -> Value:
    return reduction("min", value, axis)


def maximum(a: Any, b: Any) -> Value:
    return arithmetic("max", a, b)


def minimum(a: Any, b: Any) -> Value:
    return arithmetic("min", a, b)


def abs(value: Any) -> Value:
    return arithmetic("abs", value)


def sqrt(value: Any) -> Value:
    return real("sqrt", value)


def exp(value: Any) -> Value:
    return real("exp", value)


def log(value: Any) -> Value:
    return real("log", value)


def tanh(value: Any) -> Value:
    return real("tanh", value)


def erf(value: Any) -> Value:
    return real("erf", value)


def sin(value: Any) -> Value:
    return real("sin", value)


def cos(value: Any) -> Value:
    return real("cos", value)


def pow(base: Any, exponent: Any) -> Value:
    return power("pow", base, exponent)


def _whole(name: str, value: Any) -> Value:
    (typed,) = alike(name, value)
    return typed if is_integer(typed.dtype) else real(name, typed)


def floor(value: Any) -> Value:
    return _whole("floor", value)


def ceil(value: Any) -> Value:
    return _whole("ceil", value)


def trunc(value: Any) -> Value:
    return _whole("trunc", value)


def round(value: Any) -> Value:
    """Halves go to the even neighbour."""
    return _whole("rint", value)


def cast(value: Any, dtype: Any) -> Value:
    dtype = checked_dtype(dtype)
    if isinstance(value, float) or (type(value) is int and not -(2**31) < value < 2**31):
        written = "float64" if isinstance(value, float) else "int64" if value < 2**63 else "uint64"
        exact = dtype if dtype in ("float32", "float64") else written
        value = Value(const(value, exact), exact)
    (typed,) = alike("cast", value)
    if dtype == BOOL:
        return typed if typed.dtype == BOOL else typed != 0
    node = typed.node
    if node.dtype in FLOATS and dtype in INTEGERS and not dtype.endswith("64"):
        # By way of a wider integer, so that a float beyond the range wraps round alike on every target.
        node = simplify.cast(node, "int64" if dtype == "uint32" else "int32")
    if dtype != working_type(dtype):
        node = simplify.cast(node, "float32")
    return derived(simplify.cast(simplify.cast(node, dtype), working_type(dtype)), dtype, typed)


def where(test: Any, a: Any, b: Any) -> Value:
    """`a` where the test holds and `b` elsewhere. It reads only the side that it takes."""
    test, (a, b) = condition(test), alike("select", a, b)
    if a.dtype == BOOL:
        node = simplify.make("ne", where(test, cast(a, "int32"), cast(b, "int32")).node, const(0, "int32"))
        return derived(node, BOOL, test, a, b)
    return derived(simplify.select(test.node, a.node, b.node), a.dtype, test, a, b)


def _listed(tests: tuple[Any, ...]) -> Sequence[Any]:
    return list(tests[0]) if len(tests) == 1 and hasattr(tests[0], "__iter__") else tests


def all(*tests: Any) -> Value:
    return logic("and", *_listed(tests))


def any(*tests: Any) -> Value:
    return logic("or", *_listed(tests))

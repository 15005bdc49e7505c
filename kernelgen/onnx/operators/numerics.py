"""Functions that formulas lack, composed of those that they have."""

import math
from typing import Any

import kernelgen as kg
from kernelgen.compute.value import Value
from kernelgen.expr.dtypes import FLOATS
from kernelgen.onnx.operands import typed


def is_nan(x: Value) -> Value:
    return x != x


def clamped(x: Any, low: Any, high: Any) -> Value:
    return kg.minimum(kg.maximum(x, low), high)


def sign(x: Value) -> Value:
    above = kg.where(x > 0, 1, x)
    return above if x.dtype.startswith("u") else kg.where(x < 0, -1, above)


def log1p(x: Value) -> Value:
    """For a finite x. The quotient makes up for what 1 + x rounds off."""
    return kg.where(1 + x == 1, x, kg.log(1 + x) * (x / ((1 + x) - 1)))


def expm1(x: Value) -> Value:
    """For x up to 0, without the cancellation of exp(x) - 1."""
    half = kg.tanh(x / 2)
    return 2 * half / (1 - half)


def sigmoid(x: Value) -> Value:
    return 1 / (1 + kg.exp(-x))


def softplus(x: Value) -> Value:
    return kg.maximum(x, 0) + log1p(kg.exp(-kg.abs(x)))


def quotient(a: Value, b: Value) -> Value:
    """That of integers is truncated."""
    if a.dtype in FLOATS:
        return a / b
    if a.dtype.startswith("u"):
        return a // b
    return kg.where((a % b != 0) & ((a < 0) != (b < 0)), a // b + 1, a // b)


def _scaled(x: Value) -> tuple[Value, Value, list[Value]]:
    """A positive float64 as a whole number from 2**52 to 2**53, its exponent, and powers of 2 that scale it back."""
    exponent, factors, one = typed(0, "int64"), [], typed(1, "float64")
    for shift in (-512, -512, -512, *(512 >> at for at in range(10))):
        # From 2**52 up, it only ever has to come down.
        is_due = x < 2.0**52 if shift < 0 else x >= 2.0 ** (52 + shift)
        x, exponent = x * kg.where(is_due, one * 2.0**-shift, 1), exponent + kg.cast(is_due, "int64") * shift
        factors.append(kg.where(is_due, one * 2.0**shift, 1))
    return kg.cast(x, "int64"), exponent, factors


def _wide_remainder(a: Value, b: Value) -> Value:
    """Exact, for finite float64 with a >= b > 0. No wider float is there to divide in, so it works on integers."""
    (top, high, _), (modulus, low, factors) = _scaled(a), _scaled(b)

    def times(x: Value, y: Value) -> Value:
        # The quotient is off by only a few, so the difference fits, though its two terms wrap round.
        estimate = kg.cast(x, "float64") * kg.cast(y, "float64") / kg.cast(modulus, "float64")
        return (x * y - kg.cast(estimate, "int64") * modulus) % modulus

    power = typed(1, "int64")
    for bit in reversed(range(12)):
        power = times(power, power * (1 + (high - low) // 2**bit % 2))
    rest = kg.cast(times(top, power), "float64")
    for factor in reversed(factors):
        rest = rest * factor
    return rest


def truncated_remainder(a: Value, b: Value) -> Value:
    """It has the sign of `a`."""
    if a.dtype not in FLOATS:
        return kg.where((a % b != 0) & ((a < 0) != (b < 0)), a % b - b, a % b)
    rest, step = kg.abs(kg.cast(a, "float64")), kg.abs(kg.cast(b, "float64"))
    if a.dtype == "float64":
        rest = _wide_remainder(rest, step)
    else:
        # Long division by 28 bits at a time, which float64 does exactly.
        for digit in reversed(range(2 if a.dtype == "float16" else 10)):
            unit = step * 2.0 ** (28 * digit)
            rest = rest - kg.cast(kg.cast(rest / unit, "int64"), "float64") * unit
    size = kg.where((kg.abs(a) < math.inf) & (kg.abs(b) > 0), kg.cast(rest, a.dtype), math.nan)
    return kg.where(kg.abs(a) < kg.abs(b), a, kg.where(a < 0, -size, size))


def floored_remainder(a: Value, b: Value) -> Value:
    """It has the sign of `b`."""
    if a.dtype not in FLOATS:
        return a % b
    rest = truncated_remainder(a, b)
    return kg.where((rest != 0) & ((rest < 0) != (b < 0)), rest + b, rest)


def _integer_power(x: Value, y: Value) -> Value:
    y = kg.cast(y, "int64")
    # Beyond 63 only the powers of 0, 1 and -1 do not overflow, and those go by parity. So do negative ones.
    small = kg.cast(kg.where((y < 0) | (y > 63), 62 + y % 2, y), x.dtype) & 63
    return kg.where((y < 0) & (kg.abs(x) != 1), 0, x**small)


def power(x: Value, y: Value) -> Value:
    if x.dtype in FLOATS:
        wide = "float32" if {x.dtype, y.dtype} <= set(FLOATS) - {"float64"} else "float64"
        return typed(x, wide) ** typed(y, wide)
    if y.dtype not in FLOATS:
        return _integer_power(x, y)
    real = kg.cast(x, "float64") ** kg.cast(y, "float64")
    # A whole result, such as the root of 9, may come out a little short, and truncation would lose 1.
    return kg.where(kg.trunc(y) == y, _integer_power(x, y), kg.cast(real * (1 + 2.0**-46), x.dtype))


def constant_power(x: Value, y: float) -> Value:
    if y == 0:
        return typed(1, x.dtype)
    if abs(y) <= 16 and ((2 * y % 1 == 0) if x.dtype in FLOATS else (y > 0 and y % 1 == 0)):
        return x**y
    return power(x, kg.cast(y, "int64" if isinstance(y, int) else "float64" if x.dtype == "float64" else "float32"))

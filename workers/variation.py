"""Draws an input's values for each data set."""

import math
import zlib
from typing import NamedTuple

import numpy as np

from farm.records.data_sets import DATA_SETS
from farm.records.kernel import LARGEST, Arg, Number, is_inexact
from farm.workers.arrays import Array, dtype_of
from farm.workers.compare import RTOL

Interval = tuple[Number, Number]

# In multiples of the usual data's largest size. The exponential overflows from 89 in float32, and from 710 in float64.
_FLOATS = {
    "moderate": (-10, 10),
    "large": (-1000, 1000),
    "small": (-1e-4, 1e-4),
    "negative": (-1, -0.01),
    "large_negative": (-1000, -200),
    "positive": (0.01, 1),
    "large_positive": (200, 1000),
    "zero": (0, 0),
    "huge": (-1e9, 1e9),
}
# Products of these neither overflow nor vanish.
_HALVES = {
    "large": (-128, 128),
    "small": (-0.01, 0.01),
    "large_negative": (-128, -100),
    "large_positive": (100, 128),
    "huge": (-6e4, 6e4),
}
_BYTES = {
    "moderate": (-4, 4),
    "large": (-16, 16),
    "small": (-0.125, 0.125),
    "large_negative": (-16, -12),
    "large_positive": (12, 16),
    "huge": (-448, 448),
}
_NARROW = {"float16": _HALVES, "float8_e4m3fn": _BYTES, "float8_e5m2": _BYTES}
_PEAK = 128  # more would swamp the other terms of a sum
_LESSER_PEAK = 0.75


class Drawn(NamedTuple):
    """One input's values for a data set."""

    values: Array
    excluding: Interval | None  # a `range` that would rule such values out
    is_special: bool  # whether they are of the data set's kind, which the arg's range may not allow


def usual_interval(arg: Arg) -> Interval:
    if is_inexact(arg.dtype):
        return arg.range or (-1, 1)
    return arg.range or ((0, 1) if arg.dtype == "bool" else (0, 200) if arg.dtype[0] == "u" else (-100, 100))


def is_varied(arg: Arg, data_set: str) -> bool:
    """Integers that the user supplies may be indices, and the `fill` of an output is what the kernel counts on."""
    varies, is_float = DATA_SETS[data_set].varies, is_inexact(arg.dtype)
    is_supplied = arg.is_supplied or arg.fill is not None
    if not arg.has_data or (arg.is_output and arg.fill is not None) or (is_supplied and not is_float):
        return False
    return varies in ("all", "floats" if is_float else "integers")


def growth(data_set: str) -> float:
    """How many times larger than usual its floats may be."""
    return float(max(map(abs, _FLOATS.get(data_set, (1,)))))


def _real(values: Array) -> Array:
    """With a complex number as two."""
    return values.view(values.real.dtype) if values.dtype.kind == "c" else values


def _working_dtype(arg: Arg) -> type[np.floating]:
    return np.float64 if arg.dtype in ("float64", "complex128") else np.float32


def roundable(reals: Array, arg: Arg) -> Array:
    """An 8-bit float has so few values that rounding to one would often leave the arg's range, or overflow."""
    if not arg.dtype.startswith("float8"):
        return reals
    every = np.arange(256, dtype=np.uint8).view(dtype_of(arg.dtype)).astype(np.float32)
    low, high = arg.range or (-LARGEST[arg.dtype], LARGEST[arg.dtype])
    within = every[(every >= low) & (every <= high)]
    return np.asarray(np.clip(reals, *((within.min(), within.max()) if within.size else (low, high))))


def _stored(reals: Array, arg: Arg) -> Array:
    reals = roundable(reals, arg)
    with np.errstate(over="ignore"):
        return reals.view(arg.dtype) if "complex" in arg.dtype else reals.astype(dtype_of(arg.dtype), copy=False)


def _uniform(generator: np.random.Generator, interval: Interval, like: Array) -> Array:
    (low, high), shares = interval, generator.random(like.size, like.dtype)
    values: Array = np.clip((1 - shares) * low + shares * high, low, high)
    return values


def _peaks(data_set: str, low: Number, high: Number) -> Interval:
    """The first and the last element. Each end is in turn the greatest, the least and the largest in size."""
    if data_set.endswith("first"):
        return high, low * _LESSER_PEAK if low < 0 < high else low
    return _peaks("first", low, high)[::-1]


def _floats(arg: Arg, data_set: str, usual: Array, generator: np.random.Generator) -> Drawn:
    low, high = usual_interval(arg)
    if (arg.is_supplied or arg.fill is not None) and not arg.range:
        finite = usual[np.isfinite(usual)]
        low, high = (float(finite.min()), float(finite.max())) if finite.size else (0, 0)
        low, high = (low, high) if low < high else sorted((low / 2, low * 1.5)) if low else (-1, 1)
    size, limits = max(abs(low), abs(high)), arg.range or (-math.inf, math.inf)
    if data_set in ("first", "last"):
        peak = _PEAK * size if arg.dtype != "float16" else min(_PEAK * size, 6e4)
        quarter = (high / 4 - low / 4) * bool(arg.range)
        values = _uniform(generator, (low + quarter, high - quarter), usual)
        values[-1], values[0] = _peaks(data_set, *(arg.range or (-peak, peak)))[::-1]
        return Drawn(values, None, True)
    without_zero = (size / 20, high) if high >= -low else (low, -size / 20)
    if data_set == "sparse" and limits[0] <= 0 <= limits[1]:
        values = _uniform(generator, (low, high), usual) * generator.integers(0, 2, usual.size, np.int8)
        return Drawn(values, without_zero, True)
    if wish := _NARROW.get(arg.dtype, {}).get(data_set, _FLOATS.get(data_set)):
        # Within a wide range, the sizes near 1 are still worth a set of their own.
        unit = min(size, 1) if arg.range and data_set in ("moderate", "small") else size
        if arg.range and data_set.startswith("large_"):  # the outer part of the range, if that is large
            wish = (wish[0] / growth(data_set), wish[1] / growth(data_set)) if size > _PEAK else (math.inf, -math.inf)
        least, most = max(unit * wish[0], limits[0]), min(unit * wish[1], limits[1])
        if least <= most and (least, most) != limits:
            excluding = (low, high) if growth(data_set) > 1 and not arg.range else without_zero
            excluding = {"negative": (0, size), "positive": (-size, 0)}.get(data_set, excluding)
            return Drawn(_uniform(generator, (least, most), usual), excluding, True)
    return Drawn(_uniform(generator, (low, high), usual), None, data_set == "fresh")


def _keep_structure(values: Array, supplied: Array) -> Array:
    """A kernel may count on what the user's own data has: symmetry, order, and its zeros and infinities."""
    is_square = supplied.ndim > 1 and supplied.shape[-1] == supplied.shape[-2]
    if is_square and np.array_equal(supplied, supplied.mT):
        values = np.triu(values) + np.triu(values, 1).mT
    rises, falls = ((supplied[..., 1:] >= supplied[..., :-1]).all(), (supplied[..., 1:] <= supplied[..., :-1]).all())
    if rises != falls:
        return np.sort(values)[..., :: 1 if rises else -1]
    return np.where(((supplied == 0) & supplied.any()) | ~np.isfinite(supplied), supplied, values)


def _integers(arg: Arg, data_set: str, count: int, generator: np.random.Generator) -> Drawn:
    low, high = map(int, usual_interval(arg))
    is_bounded = arg.range is not None or arg.dtype == "bool"
    least, most = (low, high) if is_bounded else (int(np.iinfo(arg.dtype).min), int(np.iinfo(arg.dtype).max))

    def between(first: int, last: int) -> Array:
        return generator.integers(first, last, count, dtype_of(arg.dtype), endpoint=True)

    if data_set in ("int_first", "int_last"):
        quarter = (high - low + 2) // 4
        values = between(low + quarter, high - quarter) if quarter else between(low, low)
        ends = (least, most) if is_bounded else (max(least, -(2**15 - 1)), min(most, 2**15 - 1))
        first, last = _peaks(data_set, *ends)
        values[-1], values[0] = int(last), int(first)
        return Drawn(values, None, True)
    sixteenth = (most - least) // 16
    wishes = {
        "int_whole": None if is_bounded else (least, most),
        "int_moderate": (max(least, -(2**15)), min(most, 2**15 - 1)) if most - least > 2**16 else None,
        "int_high": (most - sixteenth, most),
        "int_low": (least, least + sixteenth),
        "int_zero": (0, 0) if least <= 0 <= most and (least or sixteenth) else None,
    }
    if (wish := wishes.get(data_set)) is None or wish[0] > wish[1]:
        return Drawn(between(low, high), None, data_set == "fresh")
    values = between(*wish)
    values[generator.integers(0, count, 2 + count // 64)] = np.resize(np.array(wish, values.dtype), 2 + count // 64)
    # The ends of a range cannot be ruled out by another range.
    return Drawn(values, (1, high) if data_set == "int_zero" else None if is_bounded else (low, high), True)


def draw(arg: Arg, data_set: str, usual: Array) -> Drawn:
    """`usual` is the arg's usual data, in its shape. The values are flat, and depend only on the two names."""
    generator = np.random.default_rng(zlib.crc32(f"{arg.name} {data_set}".encode()))
    if arg.values:
        values = generator.choice(np.array(arg.values), usual.size).astype(usual.dtype)
        return Drawn(values, None, data_set == "fresh")
    if not is_inexact(arg.dtype):
        return _integers(arg, data_set, usual.size, generator)
    reals = _real(usual).astype(_working_dtype(arg), copy=False)
    drawn = _floats(arg, data_set, reals.reshape(-1), generator)
    values = _keep_structure(drawn.values.reshape(reals.shape), reals) if arg.is_supplied else drawn.values
    return drawn._replace(values=_stored(np.ascontiguousarray(values).reshape(-1), arg))


def jittered(arg: Arg, values: Array, jitter: int) -> Array:
    """Floats, each moved up or down by the tolerance of their dtype."""
    direction, is_reversed = divmod(jitter - 1, 2)
    reals = _real(values.reshape(-1)).astype(_working_dtype(arg))
    generator = np.random.default_rng(zlib.crc32(f"{arg.name} {direction}".encode()))
    step = min(RTOL[arg.dtype], RTOL["bfloat16"]) * (-1 if is_reversed else 1)  # a whole step would excuse too much
    reals *= np.where(generator.integers(0, 2, reals.size, bool), 1 + step, 1 - step)
    return _stored(np.clip(reals, *arg.range) if arg.range else reals, arg)

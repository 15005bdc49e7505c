"""The types of values."""

import math

INDEX = "index"  # an integer that never wraps round, so algebra holds for it
BOOL = "bool"
HALVES = ("float16", "bfloat16")
QUARTERS = ("float8_e4m3fn", "float8_e5m2")  # a cast to one gives its largest number in the place of any beyond it
NARROW_FLOATS = (*HALVES, *QUARTERS)  # only stored and cast: their arithmetic is done in float32
FLOATS = (*NARROW_FLOATS, "float32", "float64")
INTEGERS = tuple(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64))


def size_of(dtype: str) -> int:
    """In bytes. Indices and conditions count as they do in the lanes of a vector."""
    return 4 if dtype in (INDEX, BOOL) else int(dtype.partition("_")[0].rpartition("t")[2]) // 8


def is_integer(dtype: str) -> bool:
    return dtype == INDEX or dtype in INTEGERS


def integer_range(dtype: str) -> tuple[int, int]:
    bits = 8 * size_of(dtype)
    return (0, 2**bits - 1) if dtype.startswith("u") else (-(2 ** (bits - 1)), 2 ** (bits - 1) - 1)


def identity_of(reducer: str, dtype: str) -> int | float:
    """What a reduction by `add`, `max` or `min` starts from."""
    least, most = (-math.inf, math.inf) if dtype in FLOATS else integer_range(dtype)
    return {"add": 0, "max": least, "min": most}[reducer]

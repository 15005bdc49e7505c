"""Whether an output agrees with the expected one."""

import zlib
from collections.abc import Hashable, Mapping
from typing import NamedTuple

import numpy as np

from farm.records.kernel import Arg, Method, is_inexact
from farm.workers.arrays import Array, Bytes, as_bytes, dtype_of

RTOL: Mapping[str, float] = {
    "float8_e4m3fn": 0.13,  # the step to the next number, and not two
    "float8_e5m2": 0.26,
    "bfloat16": 3e-2,
    "float16": 5e-3,
    "float32": 1e-4,
    "float64": 1e-10,
    "complex64": 1e-4,
    "complex128": 1e-10,
}
_LEAST_STEP = {"float8_e4m3fn": 2.0**-9, "float8_e5m2": 2.0**-16}
_CHUNK = 1 << 15  # elements: the temporaries stay in cache, and a large output needs no large ones
_MAGNITUDE_SAMPLE = 2047
_ENOUGH_SIZES = 32
_WIDEST_SPREAD = 100  # from the smallest twentieth of the sizes to the typical one


def same_bytes(a: Bytes, b: Bytes) -> bool:
    whole = a.size // 8 * 8
    wide_a, wide_b = a[:whole].view(np.uint64), b[:whole].view(np.uint64)
    return bool((wide_a == wide_b).all() and (a[whole:] == b[whole:]).all())


def widened(values: Array) -> Array:
    """Values in a dtype that NumPy subtracts quickly and without wrapping round."""
    if values.dtype.kind in "iub":
        return values.astype(np.longdouble if values.itemsize == 8 else np.float64)
    return values.astype(np.float32) if values.itemsize <= 2 else values


def _magnitude(expected: Array) -> float:
    """A typical element's size, such that huge elements cannot excuse errors in the rest.

    It is the median of the distinct sizes, so a mask's -1e9 counts once however much of the output it fills.
    """
    for values in (expected[:: max(1, expected.size // _MAGNITUDE_SAMPLE) | 1], expected):
        sizes = np.abs(widened(values))
        sizes = np.unique(sizes[np.isfinite(sizes) & (sizes > 0)])
        if sizes.size >= _ENOUGH_SIZES:
            break
    return (
        float(min(sizes[(sizes.size - 1) // 2], _WIDEST_SPREAD * float(sizes[sizes.size // 20]))) if sizes.size else 0.0
    )


def large_size(values: Array) -> float:
    """Nine in ten of the distinct sizes are smaller, so neither a mask nor a few outliers set it."""
    sizes = np.abs(widened(values.reshape(-1)[:: max(1, values.size >> 16) | 1])).astype(np.float64)
    sizes = np.unique(sizes[np.isfinite(sizes)])
    return float(sizes[(sizes.size - 1) * 9 // 10]) if sizes.size else 0.0


class Mismatch(NamedTuple):
    """How an output differs from the expected one."""

    wrong: int  # how many elements
    first: int  # the index of one
    element: Bytes  # which it holds


class Expectation:
    """One output's expected contents, with the tolerance: |got - expected| <= atol + rtol * |expected| + slack."""

    def __init__(
        self,
        arg: Arg,
        expected: Bytes,
        method: Method,
        unknown: Array | None = None,
        key: Hashable = None,
        slack: Array | None = None,
    ) -> None:
        self._arg, self.content, self._unknown, self.slack = arg, expected, unknown, slack
        self.key = object() if key is None else key  # equal only for equal contents
        self._values = expected.view(dtype_of(arg.dtype))
        inexact = is_inexact(arg.dtype)
        self.rtol = RTOL.get(arg.dtype, 0.0) if method.rtol is None else method.rtol
        if method.atol is not None:
            self.atol = method.atol
        elif arg.dtype in _LEAST_STEP and method.rtol is None:
            # Such outputs are summed in a wider type and rounded once, so a small one is no further off than a large.
            self.atol = max(RTOL["float16"] * _magnitude(self._values), _LEAST_STEP[arg.dtype])
        else:
            self.atol = self.rtol * _magnitude(self._values) if inexact else 0.0

    def _settled(self) -> Array:
        """With zeros where they are unknown."""
        return self._values if self._unknown is None else (self.content * ~self._unknown).view(self._values.dtype)

    @property
    def checksum(self) -> int:
        """Zeros of either sign count alike."""
        known = self._settled()
        return zlib.crc32(as_bytes(np.where(known == 0, np.zeros_like(known), known)).data)

    @property
    def is_all_zero(self) -> bool:
        known = self._settled()
        return not any(known[start : start + _CHUNK].any() for start in range(0, known.size, _CHUNK))

    def completed(self, content: Bytes, unchecked: Array | None) -> Bytes:
        """`content`, with the expected bytes wherever either side has none to compare."""
        for mask in (unchecked, self._unknown):
            content = content if mask is None else np.where(mask, self.content, content)
        return content

    def mismatch(self, content: Bytes) -> Mismatch | None:
        if same_bytes(content, self.content):
            return None
        got = content.view(self._values.dtype)
        count, first = 0, -1
        with np.errstate(all="ignore"):
            for start in range(0, got.size, _CHUNK):
                wrong = self._wrong(got, slice(start, start + _CHUNK))
                if wrong.size and first < 0:
                    first = start + int(wrong[0])
                count += wrong.size
        return Mismatch(count, first, got[first : first + 1].view(np.uint8)) if count else None

    def describe(self, mismatch: Mismatch, poison: Bytes | None = None) -> str:
        """`poison` is what an unwritten element holds."""
        count, first, element = mismatch
        unwritten = poison is not None and same_bytes(element, poison)
        found = "was not written" if unwritten else f"is {element.view(self._values.dtype)[0]!s}"
        return (
            f"{element_name(self._arg, first)} {found}, "
            f"expected {self._values[first]!s}; {count} of {self._values.size} elements differ "
            f"(rtol {self.rtol:g}, atol {self.atol:.3g})"
        )

    def _wrong(self, got: Array, part: slice) -> Array:
        got, expected, slack = got[part], self._values[part], 0 if self.slack is None else self.slack[part]
        if self._arg.dtype == "bool":
            return np.flatnonzero((got.view(np.uint8) ^ expected.view(np.uint8)) > slack)
        got, expected = widened(got), widened(expected)
        error = np.abs(got - expected)
        # An infinite allowance, from an infinite expected value, must excuse nothing: inf - inf is NaN.
        error -= self.rtol * np.abs(expected) + slack
        if error.max() <= self.atol:
            return np.empty(0, np.intp)
        return np.flatnonzero(~((error <= self.atol) | (got == expected) | (np.isnan(got) & np.isnan(expected))))


def element_name(arg: Arg, flat_index: int) -> str:
    position = np.unravel_index(flat_index, arg.shape or (1,))
    return f"{arg.name}[{', '.join(str(int(index)) for index in position)}]"

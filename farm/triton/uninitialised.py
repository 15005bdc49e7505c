"""Fills what `torch.empty` returns with a pattern, by which memory that nobody has written can be told later."""

import numpy as np
import torch

from farm.triton.launch import Region
from farm.workers.arrays import Array, Bytes

_NAN = np.array([0xF5, 0xFF] * 4, np.uint8)  # in every float of two bytes or more
_WORD = np.array([0xD1, 0xB7, 0xA3, 0xC5], np.uint8)  # for other types, of which one element could be real data


def _units(content: Bytes, dtype: torch.dtype) -> tuple[Array, Array]:
    """The whole elements or words of `content`, and the pattern as one of them."""
    pattern = _NAN[: dtype.itemsize] if dtype.is_floating_point and dtype.itemsize > 1 else _WORD
    unit = np.dtype(f"u{pattern.size}")
    return content[: content.size // pattern.size * pattern.size].view(unit), pattern.view(unit)


def poison(tensor: torch.Tensor) -> None:
    units, pattern = _units(Region("", tensor.untyped_storage()).content, tensor.dtype)
    units[:] = pattern


def unset_bytes(content: Bytes, dtype: torch.dtype) -> Array:
    """For each byte, whether it still holds the pattern."""
    (units, pattern), unset = _units(content, dtype), np.zeros(content.size, bool)
    if (found := units == pattern).any():
        unset[: units.nbytes] = np.repeat(found, units.itemsize)
    return unset

"""Reads from the bytes that a launch touched whether it ran past the edge of a view, or stopped short of it.

A kernel may well do either on purpose, so each is blamed only where the edge is just where a block size would put it.
"""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch

from farm.triton.launch import EmulatedLaunch, Region
from farm.workers.arrays import Array, Bytes
from ptxopt.emulator.memory import Watch

_BLOCK_NAME = re.compile(r"(?i:block|tile|chunk)|^(B[A-Z0-9]{0,2}|T[MNK])$")
_STRIDE_NAME = re.compile(r"stride|pitch|^ld|^s_?[a-z]{1,2}$", re.IGNORECASE)
_LEAST_BLOCK = 4
_MOST_LENGTHS = 4096  # a larger tensor of integers is not taken for a list of lengths


def elements_of(per_byte: Array, view: torch.Tensor) -> Array:
    """For each of the view's elements, the entry of its first byte in an array that has one for each of its storage."""
    size = view.element_size()
    first = per_byte[int(view.storage_offset()) * size :]
    return np.lib.stride_tricks.as_strided(first, view.shape, [size * each for each in view.stride()])


def outside_views(region: Region) -> Array | None:
    """For each byte of the storage, whether it is in none of the arguments. None if there is no such byte."""
    if not region.views or any(
        each.is_contiguous() and each.nbytes == region.content.size for each in region.views.values()
    ):
        return None
    outside = np.ones(region.content.size, bool)
    for view in region.views.values():
        for byte in range(view.element_size() if view.numel() else 0):
            elements_of(outside[byte:], view)[...] = False
    return outside if outside.any() else None


class Sizes:
    """The whole numbers that a launch is given."""

    def __init__(self, launch: EmulatedLaunch) -> None:
        named = zip(launch.function.params, launch.values, strict=True)
        given = [(each, value) for each, value in named if type(value) is int and not _STRIDE_NAME.search(each.name)]
        self.constants = {value for each, value in given if each.is_constexpr and value >= _LEAST_BLOCK}
        self.blocks = {value for each, value in given if value in self.constants and _BLOCK_NAME.search(each.name)}
        self.lengths = {value for each, value in given if not (each.is_constexpr and _BLOCK_NAME.search(each.name))}
        self.constants = {each for each in self.constants if each in self.blocks or each & (each - 1) == 0}


def _offsets(view: torch.Tensor, shape: list[int], strides: list[int], storage_bytes: int) -> Array:
    """Of the first byte of each element that the view would have with this shape, as far as the storage goes."""
    offsets = np.array(view.storage_offset(), np.int64)
    for size, stride in zip(shape, strides, strict=True):
        offsets = np.unique(offsets.reshape(-1, 1) + stride * np.arange(min(size, storage_bytes // max(stride, 1) + 1)))
    offsets = offsets * view.element_size()
    return offsets[offsets < storage_bytes]


def overrun(region: Region, access: int, sizes: Sizes) -> str | None:
    """Says how accesses outside the views fill up a last block, if they do. A view may also be a mere base address."""
    assert region.watch
    foreign = region.watch.having(Watch.FOREIGN)
    strays = region.watch.having(access) & foreign
    for name, view in region.views.items():
        layouts = [(list(view.shape), list(view.stride()))] + [([view.numel()], [1])] * view.is_contiguous()
        for shape, strides in layouts if view.numel() > 1 else ():
            widest = [max((-(-size // each) * each for each in sizes.constants), default=size) for size in shape]
            widest = [wide if size > 1 else size for size, wide in zip(shape, widest, strict=True)]
            if np.count_nonzero(strays) > (math.prod(widest) - view.numel()) * view.element_size():
                continue
            for axis, size in enumerate(shape):
                for block in sorted(each for each in sizes.constants if size % each and size > 1):
                    rounded = -(-size // block) * block
                    ends = [
                        _offsets(view, [*shape[:axis], end, *shape[axis + 1 :]], strides, foreign.size)
                        for end in (rounded, rounded + 1)
                    ]
                    filling, beyond = ends[0][foreign[ends[0]]], np.setdiff1d(ends[1], ends[0])
                    if filling.size and strays[filling].all() and not (beyond.size and strays[beyond].all()):
                        edge = f"the end of the view {name}, of shape {tuple(view.shape)}"
                        return f"{edge}: {rounded} elements where it has {size}"
    return None


@dataclass
class Remainder:
    """The end of one of a view's dimensions, which a launch did not touch."""

    region: Region
    name: str
    view: torch.Tensor  # flattened, if the remainder is at the end of all of it
    axis: int
    covered: int
    is_output: bool
    content: Bytes  # of its first bytes, after the launch

    def of(self, per_byte: Array) -> Array:
        return elements_of(per_byte, self.view)[(slice(None),) * self.axis + (slice(self.covered, None),)]

    def is_edge_of(self, other: torch.Tensor) -> bool:
        """Whether another view of the storage begins or ends just where the remainder begins."""
        start = self.view.storage_offset() + self.covered * self.view.stride(self.axis)
        return other.storage_offset() == start or (self.covered in other.shape and other.numel() < self.view.numel())

    def __str__(self) -> str:
        size, where = self.view.shape[self.axis], f" along dimension {self.axis}" * (self.view.ndim > 1)
        verb = "writes" if self.is_output else "reads"
        return f"it {verb} only the first {self.covered} of the {size} elements of {self.name}{where}"


def _prefixes(touched: Array, view: torch.Tensor) -> Iterator[tuple[torch.Tensor, int, int]]:
    """Each dimension along which a start of the view is touched, and nothing after it."""
    for each in [view] + [view.view(-1)] * (view.ndim > 1) if view.is_contiguous() else [view]:
        elements = elements_of(touched, each)
        for axis in range(each.ndim):
            along = np.asarray(elements.any(tuple(other for other in range(each.ndim) if other != axis)))
            if 0 < (covered := int(along.sum())) < along.size and along[:covered].all():
                yield each, axis, covered


def remainders(launch: EmulatedLaunch, sizes: Sizes) -> list[Remainder]:
    """What is left where a length was divided by a block size and rounded down, and nothing else explains the edge."""
    found = []
    views = [(region, name, view) for region in launch.regions for name, view in region.views.items() if view.numel()]
    dimensions = {size for _, _, view in views for size in (*view.shape, view.numel())}
    for region, name, view in views:
        assert region.watch
        is_output = bool(region.watch.line_of("store"))
        for each, axis, covered in _prefixes(region.watch.having(Watch.STORED if is_output else Watch.LOADED), view):
            size = each.shape[axis]
            if covered in sizes.lengths | dimensions or any(_has_length(its, covered) for _, _, its in views):
                continue
            remainder = Remainder(region, name, each, axis, covered, is_output, np.zeros(0, np.uint8))
            is_told, is_unset = size in sizes.lengths, remainder.of(region.watch.having(Watch.UNSET)).all()
            # With an output for each whole block it may be pooling, which drops a remainder by definition.
            divisors = [block for block in sizes.constants if is_output or size // block not in dimensions - {1}]
            is_floor = any(covered == size // block * block for block in divisors)
            is_short = covered in sizes.blocks or (is_unset and any(covered % block == 0 for block in sizes.blocks))
            if (is_floor and (is_told or is_unset)) or (is_short and is_told and is_output):
                remainder.content = remainder.of(region.content).copy()
                found.append(remainder)
    return sorted(found, key=lambda each: not each.is_output)


def _has_length(view: torch.Tensor, length: int) -> bool:
    is_index = view.dtype in (torch.int32, torch.int64) and view.numel() <= _MOST_LENGTHS
    return is_index and (int(view.max()) == length - 1 or (view.numel() < length and bool((view == length).any())))

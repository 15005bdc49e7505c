"""Tensor maps: what NVIDIA's driver requires of one, and the 128 bytes that stand for one on the emulator."""

import math
import struct
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

BYTES = 128
# By CUtensorMapDataType, without the packed types of later GPUs.
ELEMENT_BYTES = (1, 2, 4, 4, 8, 8, 2, 4, 8, 2, 4, 4, 4)
DATA_TYPES: Mapping[str, int] = {
    **dict.fromkeys(("bool", "int8", "uint8", "float8_e4m3fn", "float8_e5m2"), 0),
    "int16": 1,
    "uint16": 1,
    "uint32": 2,
    "int32": 3,
    "uint64": 4,
    "int64": 5,
    "float16": 6,
    "float32": 7,
    "float64": 8,
    "bfloat16": 9,
    "tfloat32": 11,
}
SWIZZLE_BYTES = (0, 32, 64, 128)  # by CUtensorMapSwizzle
MOST_RANK, MOST_BOX, MOST_STEP, GRANULE = 5, 256, 8, 16
_FIRST_FLOAT = 6


@dataclass(frozen=True)
class Im2col:
    """What `cuTensorMapEncodeIm2col` takes in the place of a box: the corners of the spatial dimensions, and a size."""

    lower: Sequence[int]
    upper: Sequence[int]
    channels: int
    pixels: int


@dataclass(frozen=True)
class Tiling:
    """The values of `cuTensorMapEncodeTiled`, the innermost dimension first. `strides`, in bytes, lacks that one."""

    address: int
    data_type: int
    sizes: Sequence[int]
    strides: Sequence[int]
    box: Sequence[int] | Im2col
    steps: Sequence[int] = ()
    swizzle: int = 0
    fills_with_nans: bool = False

    def objections(self) -> Iterator[str]:
        """Why the driver would refuse it."""
        if self.data_type >= len(ELEMENT_BYTES) or self.swizzle >= len(SWIZZLE_BYTES):
            yield "its type or its swizzle is one of a later GPU than sm_90"
            return
        if not 1 <= len(self.sizes) <= MOST_RANK:
            yield f"it has {len(self.sizes)} dimensions, and may have 1 to {MOST_RANK}"
            return
        box = [self.box.channels] if isinstance(self.box, Im2col) else self.box
        row_bytes, span = box[0] * ELEMENT_BYTES[self.data_type], SWIZZLE_BYTES[self.swizzle]
        if self.address % GRANULE:
            yield f"it must start at a multiple of {GRANULE} bytes"
        if not all(0 < size <= 2**32 for size in self.sizes):
            yield "each size must be from 1 to 2^32"
        for stride in self.strides:
            if stride % GRANULE or not 0 <= stride < 2**40:
                yield f"a stride is {stride} bytes, and must be a multiple of {GRANULE} below 2^40"
        if not all(0 < size <= MOST_BOX for size in box):
            yield f"each side of the box must be from 1 to {MOST_BOX}"
        if not all(0 < step <= MOST_STEP for step in self.steps):
            yield f"each step must be from 1 to {MOST_STEP}"
        if row_bytes % GRANULE:
            yield f"a row of the box is {row_bytes} bytes, and must be a multiple of {GRANULE}"
        if span and row_bytes > span:
            yield f"a row of the box is {row_bytes} bytes, which is more than the swizzle's {span}"
        if self.fills_with_nans and self.data_type < _FIRST_FLOAT:
            yield "only floats of 16 bits or more can be padded with NaNs"

    @property
    def reach(self) -> int:
        """How many bytes lie from its start to its end."""
        element = ELEMENT_BYTES[self.data_type]
        return element + sum(map(math.prod, zip((n - 1 for n in self.sizes), (element, *self.strides), strict=True)))

    def emulated(self) -> bytes:
        """As `tensor_map_t` in the emulator's tensors.c. Its second word is free, since launchers edit a bit there."""

        def padded(values: Sequence[int], count: int, value: int = 0) -> list[int]:
            return [*values, *[value] * (count - len(values))]

        window = self.box if isinstance(self.box, Im2col) else Im2col((), (), 0, 0)
        box = [window.channels, window.pixels] if isinstance(self.box, Im2col) else self.box
        return struct.pack(
            "<Q8x4Q5I5H6h5B6B",
            self.address,
            *padded(self.strides, MOST_RANK - 1),
            *padded([size % 2**32 for size in self.sizes], MOST_RANK),
            *padded(box, MOST_RANK),
            *padded(window.lower, 3),
            *padded(window.upper, 3),
            *padded(self.steps, MOST_RANK, 1),
            *(len(self.sizes), self.data_type, 0, self.swizzle, self.fills_with_nans, isinstance(self.box, Im2col)),
        ).ljust(BYTES, b"\0")

"""The stand-in driver's tensor maps. They are the emulator's, so kernels can use them, and equal maps have equal bytes."""

import ctypes
import struct

from standin_memory import device_address
from standin_state import GPUS, device_bytes, log, require, state, u32

from ptxopt.tensor_maps import Tiling

ELEMENT_BYTES = (1, 2, 4, 4, 8, 8, 2, 4, 8, 2, 4, 4, 4)  # by CUtensorMapDataType, without the packed types
FIRST_FLOAT, INTERLEAVE_32B, SWIZZLE_32B = 6, 2, 1
SWIZZLE_BYTES = (None, 32, 64, 128)
# Drivers up to CUDA 13.1 set this in the second word even of a small tensor's map, where it makes copies fail.
LARGE_TENSOR = 1 << 21


def _read(address, kind, count):
    return list((kind * count).from_address(address)) if count else []


def cuTensorMapEncodeTiled(out, kind, rank, address, sizes, strides, box, steps, interleave, swizzle, promotion, fill):
    kind, rank, interleave, swizzle, promotion, fill = map(u32, (kind, rank, interleave, swizzle, promotion, fill))
    require(int(GPUS[state.contexts[-1] - 1][1][3:]) >= 90, 801)
    require(out and out % 64 == 0 and kind < len(ELEMENT_BYTES) and (3 if interleave else 1) <= rank <= 5)
    require(interleave <= 2 and swizzle <= 3 and promotion <= 3 and fill <= (kind >= FIRST_FLOAT))
    sizes, strides = _read(sizes, ctypes.c_uint64, rank), _read(strides, ctypes.c_uint64, rank - 1)
    box, steps = _read(box, ctypes.c_uint32, rank), _read(steps, ctypes.c_uint32, rank)
    alignment, row_bytes = 32 if interleave == INTERLEAVE_32B else 16, box[0] * ELEMENT_BYTES[kind]
    require(address % alignment == 0 and all(each % alignment == 0 and each < 2**40 for each in strides))
    require(all(0 < each <= 2**32 for each in sizes) and all(0 < each <= 256 for each in box))
    require(all(0 < each <= 8 for each in steps) and (interleave != INTERLEAVE_32B or swizzle == SWIZZLE_32B))
    require(interleave or (row_bytes % 16 == 0 and row_bytes <= (SWIZZLE_BYTES[swizzle] or row_bytes)))
    device_bytes(address := device_address(address), 1)
    log("tensor map", rank)
    require(not interleave, 801)
    content = bytearray(Tiling(address, kind, sizes, strides, box, steps, swizzle, bool(fill)).emulated())
    struct.pack_into("Q", content, 8, LARGE_TENSOR)
    content[-1] = promotion  # the emulator ignores these two
    ctypes.memmove(out, bytes(content), 128)

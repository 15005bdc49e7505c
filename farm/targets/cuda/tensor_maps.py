"""Has NVIDIA's driver encode a tensor map."""

import ctypes

import numpy as np

from farm.records.kernel import TensorMap
from farm.targets.cuda.libcuda import _call, supported_cuda
from farm.workers.arrays import Array

BYTES, _ALIGNMENT = 128, 64
_NO_INTERLEAVE, _L2_PROMOTION_128 = 0, 2
_ELEMENT_BYTES = (1, 2, 4, 4, 8, 8, 2, 4, 8, 2, 4, 4, 4, 1, 1, 1)  # by CUtensorMapDataType
# Drivers up to this version set a bit that is wrong for a smaller tensor than this. Triton's launcher clears it too.
_LAST_FAULTY_CUDA, _SMALL_BYTES, _FAULTY_BIT = 13010, 128 << 10, np.uint64(1 << 21)


def encoded(tensor_map: TensorMap, array_address: int) -> Array:
    """As a kernel's argument."""
    room = np.zeros(BYTES + _ALIGNMENT, np.uint8)
    content, rank = room[-room.ctypes.data % _ALIGNMENT :][:BYTES], len(tensor_map.sizes)
    _call(
        "cuTensorMapEncodeTiled",
        ctypes.c_void_p(content.ctypes.data),
        tensor_map.data_type,
        rank,
        ctypes.c_void_p(array_address + tensor_map.offset),
        (ctypes.c_uint64 * rank)(*tensor_map.sizes),
        (ctypes.c_uint64 * rank)(*tensor_map.strides),
        (ctypes.c_uint32 * rank)(*tensor_map.box),
        (ctypes.c_uint32 * rank)(*tensor_map.steps or [1] * rank),
        _NO_INTERLEAVE,
        tensor_map.swizzle,
        _L2_PROMOTION_128,
        int(tensor_map.fills_with_nans),
    )
    strides = (_ELEMENT_BYTES[tensor_map.data_type], *tensor_map.strides)
    last = sum((size - 1) * stride for size, stride in zip(tensor_map.sizes, strides, strict=True))
    if supported_cuda() <= _LAST_FAULTY_CUDA and last + 1 < _SMALL_BYTES:
        content.view(np.uint64)[1] &= ~_FAULTY_BIT
    return content.view(f"V{_ALIGNMENT}")

"""The descriptor by which TMA sees a tensor. In the IR it is a constant, the first argument of a tile's copy."""

from typing import NamedTuple

from kernelgen.expr.dtypes import size_of

TENSOR_MAP = "tensor map"  # the type of such a constant
TILE_ALIGNMENT = 1024  # of a tile in shared memory, since TMA and wgmma swizzle by the bits of an address
_BY_SIZE, _TF32 = {1: 0, 2: 1, 4: 2, 8: 4}, 11  # of CUtensorMapDataType
_SWIZZLES = {16: 0, 32: 1, 64: 2, 128: 3}  # CUtensorMapSwizzle, by the bytes of a row


class TensorMap(NamedTuple):
    """The values of `cuTensorMapEncodeTiled`, the innermost dimension first. Each row of the box is swizzled whole."""

    tensor: str
    dtype: str
    sizes: tuple[int, ...]
    strides: tuple[int, ...]  # in bytes, of all but the innermost dimension
    box: tuple[int, ...]
    rounds_to_tf32: bool = False

    @property
    def data_type(self) -> int:
        return _TF32 if self.rounds_to_tf32 else _BY_SIZE[size_of(self.dtype)]

    @property
    def swizzle(self) -> int:
        return _SWIZZLES[self.box[0] * size_of(self.dtype)]

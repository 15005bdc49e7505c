"""The operator as an ordinary definition. It is the reference, and is what devices without sparse tensor cores run."""

from collections.abc import Sequence
from typing import Any

import kernelgen as kg
from kernelgen.errors import DefinitionError
from kernelgen.sparse.format import TILE_DEPTH, TILE_ROWS, VALID_PLACES, passes_of_places


def _field(byte: Any, is_high: Any, size: int) -> Any:
    """The lowest part of a number, or the next."""
    return kg.where(is_high, byte // size, byte) % size


def int6_sparse_matmul(
    M: int, N: int, K: int, dtype: str = "int8", pattern: str = "2:4", activations: Sequence[int] = (-128, 127)
) -> list[kg.Tensor]:
    """Y[M, N] = W[M, K] X[N, K]ᵀ in int32, for packed weights W."""
    if dtype != "int8":
        raise DefinitionError(f'its dtype is "int8", not {dtype}')
    if not isinstance(activations, Sequence) or [type(end) for end in activations] != [int, int]:
        raise DefinitionError(
            f"`activations` is their least and their greatest value, as in [-8, 7], not {activations!r}"
        )
    passes = passes_of_places(pattern)
    x = kg.placeholder((N, K), "int8", name="X", range=(activations[0], activations[1]))
    tiles = (-(-M // TILE_ROWS), -(-K // TILE_DEPTH), 32)
    hi, lo = (
        kg.placeholder((*tiles, size), "uint8", name=name, range=(0, 255)) for name, size in (("hi", 16), ("lo", 8))
    )
    places = kg.placeholder((*tiles, 4 * passes), "uint8", name="places", values=VALID_PLACES)

    def weight(m: Any, k: Any) -> Any:
        tile, group, half = (m // TILE_ROWS, k // TILE_DEPTH), m % 8, m // 8 % 2
        turn, at = (k // 64 % 2, k % 64) if passes == 2 else (k % 2, k // 2 % 64)
        codes = places[*tile, 4 * group + 2 * (at // 32) + half, 4 * turn * (passes - 1) + at // 8 % 4]
        code = _field(kg.cast(codes, "int32"), at // 4 % 2 == 1, 16)

        def kept(which: int) -> Any:
            lane, byte = 4 * group + at // 8 % 4, at // 4 % 2 * 2 + which
            high = _field(kg.cast(hi[*tile, lane, 8 * (at // 32) + 4 * half + byte], "int32"), turn == 1, 16)
            lows = _field(kg.cast(lo[*tile, lane, 4 * (at // 32) + byte], "int32"), turn == 1, 16)
            return 4 * ((high + 8) % 16 - 8) + _field(lows, half == 1, 4)

        return kg.cast(kg.where(code % 4 == at % 4, kept(0), kg.where(code // 4 == at % 4, kept(1), 0)), "int8")

    w, k = kg.compute((M, K), weight, name="W"), kg.reduce_axis(K, name="k")
    y = kg.compute((M, N), lambda m, n: kg.sum(kg.cast(w[m, k], "int32") * kg.cast(x[n, k], "int32"), axis=k), name="Y")
    return [hi, lo, places, x, y]

"""Structured-sparse weights of 6 bits, for `int6_sparse_matmul`. docs/tensor-cores.md describes the format."""

from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

from kernelgen.sparse.format import LEAST, MOST, TILE_DEPTH, TILE_ROWS, passes_of_places

__all__ = ["Packed", "pack", "prune", "quantize", "unpack"]

Array = npt.NDArray[Any]


class Packed(NamedTuple):
    """The first three arguments of the kernel."""

    hi: Array
    lo: Array
    places: Array


def _matrix(values: Any, what: str) -> Array:
    matrix = np.asarray(values)
    if matrix.ndim != 2 or not matrix.size or matrix.dtype.kind not in "iufV" or matrix.dtype.names:
        raise ValueError(f"{what} must be a matrix of real numbers, not {matrix.dtype} of the shape {matrix.shape}")
    _refuse(~np.isfinite(matrix.astype(np.float64)), matrix, "is not finite")
    return matrix


def _refuse(wrong: Array, values: Array, complaint: str) -> None:
    if wrong.any():
        row, column = np.unravel_index(wrong.argmax(), wrong.shape)
        raise ValueError(f"the weight at row {row}, column {column} is {values[row, column]}, which {complaint}")


def _chunks(matrix: Array, pattern: str, rows: int = 1, depth: int = 8) -> Array:
    """Padded with zeros, as [row, chunk, place, element of that place]."""
    padded = np.pad(matrix, [(0, -matrix.shape[0] % rows), (0, -matrix.shape[1] % depth)])
    return padded.reshape(len(padded), -1, 4, 3 - passes_of_places(pattern))


def prune(weights: Any, pattern: str = "2:4") -> Array:
    """Zeroes all but the largest two of each four along a row or, for `4:8`, the largest two pairs of each four."""
    matrix = _matrix(weights, "the weights")
    chunks = _chunks(matrix, pattern)
    ranks = np.argsort(np.argsort(-np.abs(chunks.astype(np.float64)).sum(-1), -1, kind="stable"), -1)
    kept = np.where((ranks < 2)[..., None], chunks, np.zeros((), matrix.dtype))
    return kept.reshape(len(matrix), -1)[:, : matrix.shape[1]].copy()


def quantize(weights: Any) -> tuple[Array, Array]:
    """Integers from -32 to 31, and for each row the scale that brings them back. A zero stays zero."""
    matrix = _matrix(weights, "the weights").astype(np.float64)
    scales = np.maximum(matrix.max(1) / MOST, matrix.min(1) / LEAST).astype(np.float32)
    scales[scales == 0] = 1
    return np.clip(np.rint(matrix / scales[:, None]), LEAST, MOST).astype(np.int8), scales


# A tile's kept weights have the axes: row tile, half of its rows, row in that half, depth tile, pass, half of the pass,
# lane in the row's four, byte. In memory they are: row tile, depth tile, row, lane, depth half, row half, byte, pass.
_WEIGHT_ORDER = (0, 3, 2, 6, 5, 1, 7, 4)
# Its places: row tile, row half, row, depth tile, pass, depth half, byte, nibble.
_PLACE_ORDER = (0, 3, 2, 5, 1, 4, 6, 7)


def _tiled_shapes(tall: int, deep: int, pattern: str) -> tuple[tuple[int, ...], tuple[int, ...]]:
    return (tall, 2, 8, deep, 2, 2, 4, 4), (tall, 2, 8, deep, passes_of_places(pattern), 2, 4, 2)


def pack(weights: Any, pattern: str = "2:4") -> Packed:
    """The weights are whole numbers from -32 to 31, in the pattern."""
    matrix = _matrix(weights, "the weights").astype(np.float64)
    _refuse(matrix != np.rint(matrix), matrix, "is not a whole number; quantize first")
    _refuse((matrix < LEAST) | (matrix > MOST), np.asarray(weights), f"is outside {LEAST} to {MOST}")
    chunks = _chunks(matrix.astype(np.int8), pattern, TILE_ROWS, TILE_DEPTH)
    is_used = (chunks != 0).any(-1)
    if (crowded := is_used.sum(-1) > 2).any():
        row, chunk = np.unravel_index(crowded.argmax(), crowded.shape)
        width = chunks[0, 0].size
        raise ValueError(
            f"the weights at row {row}, columns {chunk * width} to {(chunk + 1) * width - 1} "
            f"break the pattern {pattern}: {is_used[row, chunk].sum()} of their 4 "
            f"{'pairs' if width == 8 else 'elements'} are not zero; prune first"
        )
    places = np.sort(np.argsort(~is_used, -1, kind="stable")[..., :2], -1)
    kept = np.take_along_axis(chunks, places[..., None], 2)
    tall, deep = len(chunks) // TILE_ROWS, chunks[0].size // TILE_DEPTH
    weight_shape, place_shape = _tiled_shapes(tall, deep, pattern)
    by_pass = kept.reshape(len(kept), deep, -1, kept.shape[-1]).swapaxes(2, 3)  # the two of a pair are the two passes
    tiled = by_pass.reshape(weight_shape).transpose(_WEIGHT_ORDER).astype(np.int32)
    hi = (((tiled >> 2) & 15) << [0, 4]).sum(-1)
    lo = (((tiled & 3) << [0, 4]).sum(-1) << np.array([[0], [2]])).sum(-2)
    codes = (places[..., 0] + 4 * places[..., 1]).reshape(place_shape).transpose(_PLACE_ORDER)
    return Packed(*(each.reshape(tall, deep, 32, -1).astype(np.uint8) for each in (hi, lo, (codes << [0, 4]).sum(-1))))


def unpack(packed: Any, shape: tuple[int, int], pattern: str = "2:4") -> Array:
    """The int8 matrix of that shape."""
    tall, deep = -(-shape[0] // TILE_ROWS), -(-shape[1] // TILE_DEPTH)
    hi, lo, codes = arrays = [np.asarray(each) for each in packed]
    for name, array, last in zip(Packed._fields, arrays, (16, 8, 4 * passes_of_places(pattern)), strict=True):
        if array.dtype != np.uint8 or array.shape != (tall, deep, 32, last):
            raise ValueError(
                f"for {shape} in {pattern}, {name} must be uint8 of the shape {(tall, deep, 32, last)}, "
                f"not {array.dtype} of {array.shape}"
            )
    nibbles = (codes[..., None] >> np.array([0, 4])) & 15
    if (wrong := (nibbles & 3) >= (nibbles >> 2)).any():
        *at, _ = map(int, np.unravel_index(wrong.argmax(), wrong.shape))
        raise ValueError(f"places{at} is {codes[tuple(at)]:#04x}, which does not name two places in rising order")
    weight_shape, place_shape = _tiled_shapes(tall, deep, pattern)
    high = ((hi.reshape(tall, deep, 8, 4, 2, 2, 4, 1) >> np.array([0, 4])) & 15 ^ 8) - 8
    low = (lo.reshape(tall, deep, 8, 4, 2, 1, 4, 1) >> np.array([[[0, 4]], [[2, 6]]])) & 3
    by_pass = (4 * high + low).transpose(np.argsort(_WEIGHT_ORDER)).reshape(weight_shape)
    pair, rows = 3 - passes_of_places(pattern), tall * TILE_ROWS
    kept = by_pass.reshape(rows, deep, pair, -1).swapaxes(2, 3).reshape(rows, -1, 2, pair)
    nibbles = (
        nibbles.reshape([place_shape[axis] for axis in _PLACE_ORDER])
        .transpose(np.argsort(_PLACE_ORDER))
        .reshape(rows, -1)
    )
    chunks = np.zeros((rows, kept.shape[1], 4, pair), np.int8)
    np.put_along_axis(chunks, np.stack([nibbles & 3, nibbles >> 2], -1)[..., None], kept, 2)
    return chunks.reshape(rows, -1)[: shape[0], : shape[1]].copy()

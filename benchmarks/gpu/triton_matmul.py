"""The Triton peer: a persistent matmul on tensor descriptors, which Triton's own autotuner tunes."""

import functools
from collections.abc import Callable
from typing import Any

import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

_TILES = [(128, 256, 64, 8, 3), (128, 256, 64, 8, 4), (256, 128, 64, 8, 3), (256, 128, 64, 8, 4)]
_TILES += [(128, 128, 64, 4, 4), (128, 128, 64, 8, 5), (128, 128, 128, 8, 3), (64, 256, 64, 4, 4)]


def _set_boxes(given: dict[str, Any]) -> None:
    rows, columns, depth = given["ROWS"], given["COLUMNS"], given["DEPTH"]
    given["a"].block_shape, given["b"].block_shape = [rows, depth], [depth, columns]
    given["c"].block_shape = [rows, columns // 2]


CONFIGS = [
    triton.Config({"ROWS": rows, "COLUMNS": columns, "DEPTH": depth}, warps, stages, pre_hook=_set_boxes)
    for rows, columns, depth, warps, stages in _TILES
]


@triton.autotune(CONFIGS, key=["M", "N", "K"])
@triton.jit
def product(a, b, c, M, N, K, ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr):
    """Tiles go in bands of eight rows. A result is stored in halves, which leaves room for one more stage."""
    tall, wide = tl.cdiv(M, ROWS), tl.cdiv(N, COLUMNS)
    for tile in tl.range(tl.program_id(0), tall * wide, tl.num_programs(0), flatten=True):
        first = tile // (8 * wide) * 8
        band, within = tl.minimum(tall - first, 8), tile % (8 * wide)
        row, column = (first + within % band) * ROWS, within // band * COLUMNS
        total = tl.zeros((ROWS, COLUMNS), tl.float32)
        for step in range(tl.cdiv(K, DEPTH)):
            total = tl.dot(a.load([row, step * DEPTH]), b.load([step * DEPTH, column]), total)
        left, right = total.to(c.dtype).reshape(ROWS, 2, COLUMNS // 2).permute(0, 2, 1).split()
        c.store([row, column], left)
        c.store([row, column + COLUMNS // 2], right)


def tuned_matmul(a: Any, b: Any, c: Any, blocks: int) -> Callable[[], object]:
    """A function that enqueues c = a b. It has been called once, which tunes it."""
    described = [TensorDescriptor.from_tensor(each, [1, 1]) for each in (a, b, c)]
    call = functools.partial(product[(blocks,)], *described, *c.shape, a.shape[1])
    call()
    return call

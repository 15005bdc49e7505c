"""What each kernel of kernels.cu computes, in NumPy. Each function changes `y`, and sees y, a and b as given."""

import math
from collections.abc import Callable
from typing import Any

import ml_dtypes
import numpy as np

from farm.workers.arrays import Array

THREADS, BLOCK, N, S = 128, 64, 64, 3
T = np.arange(THREADS)


def _rows(array: Array, width: int, start: int = 0) -> Array:
    """Each thread's `width` elements, as a view."""
    return array[start : start + THREADS * width].reshape(THREADS, width)


def _collatz(value: int) -> int:
    return 0 if value == 1 else 1 + _collatz(3 * value + 1 if value % 2 else value // 2)


def _integers(a: Array, b: Array) -> list[list[int]]:
    def one(u: int, v: int) -> list[int]:
        both = (u | v << 32).to_bytes(8, "little")
        return [
            u.bit_count() + 32 - (v >> S).bit_length(),
            u * v >> 32,
            u // (v % 97 + 1),
            int(math.fmod(u - (u >> 31 << 32), S)) % 2**32,
            int.from_bytes(bytes(both[at] for at in (0, 7, 1, 4)), "little"),
            ((v << 32 | u) << S >> 32) % 2**32,
            int(f"{u:032b}"[::-1], 2),
            (u * v // (N + S) >> 20) % 2**32,
        ]

    return list(map(one, a[:THREADS].view(np.uint32).tolist(), b[:THREADS].view(np.uint32).tolist()))


def _in_order(y: Array, a: Array, step: Callable[[Array, Array], Array]) -> None:
    for i in range(7):
        _rows(y, 8)[:, i + 1] = step(_rows(y, 8)[:, i], _rows(a, 8)[:, i])


def _between(y: Array, second: Array) -> None:
    _rows(y, 4)[:, 1] = second
    _rows(y, 4)[:, 2] = _rows(y, 4)[:, 0] + second


def _put(to: Array, *columns: Any) -> None:
    to[...] = columns[0] if len(columns) == 1 else np.stack(columns, axis=1)


def _halves(y: Array, a: Array, b: Array) -> None:
    v = 2 * _rows(a, 2).astype(np.float16) * b[T, None].astype(np.float16)
    _put(_rows(y, 2), v[:, 0], np.maximum(v[:, 1], 0))


def _functions(y: Array, a: Array, b: Array) -> None:
    x = a[T].astype(np.float64)
    ten = (10 * a[T]).astype(np.float64)
    values = (np.exp(x), np.log(x + 2), np.sin(ten), np.tanh(x), (x + 2) ** -0.5, (x + 2) ** b[T], np.floor(ten))
    _put(_rows(y, 8), *values, [math.erf(each) for each in x])


def _calls(y: Array, a: Array, b: Array) -> None:
    gap = np.where(T % 2, abs(a[T] - b[T]), abs(a[2 * T] - a[2 * T + 1]))
    _put(_rows(y, 2), gap + np.array([0, 1, 1, 2, 3, 5, 8, 13])[T % 8], np.where(T % 2, a[T] ** 2, -a[T]))


def _votes(y: Array, a: Array, b: Array) -> None:
    warps = a[T].reshape(-1, 32)
    of_warp = (warps > 0).sum(axis=1) + 100 * (warps > np.float32(0.9)).any(axis=1)
    _put(_rows(y, 2), of_warp[T // 32], (b[T] > 0).reshape(-1, BLOCK).sum(axis=1)[T // BLOCK])


def _walk(a: Array, step: int, pairs: int) -> Array:
    return sum(a[16 * T + step * i + 2 * j] * a[16 * T + step * i + 2 * j + 1] for i in range(S) for j in range(pairs))  # type: ignore[return-value]


_BRAIN = ml_dtypes.bfloat16
ANSWERS: dict[str, Callable[[Array, Array, Array], None]] = {
    "saxpy": lambda y, a, b: _put(y[:THREADS], 2 * a[T] + b[T]),
    "quad": lambda y, a, b: _put(_rows(y, 4), _rows(a, 4) + _rows(b, 4)),
    "quad_staged": lambda y, a, b: _put(_rows(y, 8), _rows(a, 8) * _rows(a, 8)[:, ::-1]),
    "triple": lambda y, a, b: _put(_rows(y, 3), _rows(a, 3) - _rows(b, 3)),
    "six": lambda y, a, b: _put(_rows(y, 6), 3 * _rows(a, 6)),
    "off_by_one": lambda y, a, b: _put(_rows(y, 4, 1), _rows(a, 4, 1)),
    "unknown_offset": lambda y, a, b: _put(_rows(y, 4, S), _rows(a, 4, S)),
    "unknown_stride": lambda y, a, b: _put(_rows(y, S)[:, :2], _rows(a, S)[:, :2]),
    "byte_offset": lambda y, a, b: _put(_rows(y, 4), _rows(a, 4, S)),
    "store_between": lambda y, a, b: _between(y, a[T]),
    "load_between": lambda y, a, b: _put(_rows(y, 4)[:, :2], a[T], a[T] + 1),
    "running_sum": lambda y, a, b: _in_order(y, a, np.add),
    "shift_along": lambda y, a, b: _in_order(y, a, lambda _, own: own + 1),
    "chosen_pointer": lambda y, a, b: _put(y[:THREADS], np.where(T % 2, _rows(a, 4).sum(1), _rows(b, 4, 1).sum(1))),
    "odd_walk": lambda y, a, b: _put(y[:THREADS], _walk(a, 3, 1)),
    "even_walk": lambda y, a, b: _put(y[:THREADS], _walk(a, 4, 2)),
    "vector_walk": lambda y, a, b: _put(y[:THREADS], _walk(a, 4, 2)),
    "guarded_tail": lambda y, a, b: _put(y[: N * S + 2], a[: N * S + 2]),
    "gather": lambda y, a, b: _put(y[:THREADS], a[(at := (abs(b[T]) * 100).astype(int))] + a[at + 1]),
    "volatile_pair": lambda y, a, b: _put(_rows(y, 2), _rows(a, 2)),
    "vectors": lambda y, a, b: _put(_rows(y, 4), _rows(a, 4) + _rows(b, 4)[:, ::-1]),
    "pairs": lambda y, a, b: _put(_rows(y, 4), _rows(a, 4)[:, [2, 3, 0, 1]]),
    "read_only": lambda y, a, b: _put(y[:THREADS], a[4 * T] * a[4 * T + 3] + _rows(b, 2).sum(1)),
    "doubles": lambda y, a, b: _put(
        _rows(y.view(np.float64), 2), np.sqrt(abs(a[2 * T].astype(float))) / 3, a[2 * T + 1].astype(float) * 1e-3 + 1
    ),
    "bytes": lambda y, a, b: _put(_rows(y.view(np.int8), 4), _rows(a.view(np.int8), 4)[:, ::-1] >> 1),
    "halves": _halves,
    "brains": lambda y, a, b: _put(y[:THREADS], a[T].astype(_BRAIN) * b[T].astype(_BRAIN)),
    "integers": lambda y, a, b: _put(_rows(y.view(np.uint32), 8), _integers(a, b)),
    "functions": _functions,
    "diverging": lambda y, a, b: _put(y[:THREADS], [_collatz(t + 1) for t in range(THREADS)]),
    "reverse_in_block": lambda y, a, b: _put(y[:THREADS], a[T ^ 63]),
    "through_a_barrier": lambda y, a, b: _put(_rows(y, 2), a[T], a[T ^ 63]),
    "warp_scan": lambda y, a, b: _put(y[:THREADS], a[T].reshape(-1, 32).cumsum(axis=1).ravel() + b[T ^ 5]),
    "votes": _votes,
    "histogram": lambda y, a, b: _put(y[:8], y[:8] + np.bincount((abs(a[T]) * 8).astype(int), minlength=8)),
    "atomic_between": lambda y, a, b: _between(y, _rows(y, 4)[:, 1] + a[T]),
    "local_array": lambda y, a, b: _put(y[:THREADS], a[8 * T + (T + S) % 8]),
    "variables": lambda y, a, b: _put(y[:THREADS], np.array([1, -2, 0.5, 4])[T % 4] * a[T] + 10 + 10 * (T % 2)),
    "calls": _calls,
    "assembly": lambda y, a, b: _put(y[:THREADS], np.where(a[2 * T] > 0, 2 * a[2 * T], a[2 * T + 1])),
    "tile": lambda y, a, b: _put(
        _rows(y, 16), (_rows(a, 16).reshape(-1, 4, 4) @ _rows(b, 16).reshape(-1, 4, 4)).reshape(-1, 16)
    ),
}
# How the output is to be read, where it is not float32.
VIEWS = {"doubles": "float64", "bytes": "int8", "integers": "uint32"}
# These may be called with y for a: each thread then reads only what it alone writes.
IN_PLACE = frozenset(
    "saxpy quad quad_staged triple six off_by_one unknown_offset unknown_stride running_sum shift_along "
    "guarded_tail volatile_pair vectors pairs bytes halves tile triton_add triton_add_aligned".split()
)

"""The corpus's Triton kernels, with what they compute. Triton emits PTX without a GPU."""

from collections.abc import Callable
from typing import Any

import numpy as np
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget

from farm.workers.arrays import Array

_SIGNATURE = {"y": "*fp32", "a": "*fp32", "b": "*fp32", "n": "i32", "s": "i32"}
_Answer = Callable[[Array, Array], Array]
_KERNELS: list[tuple[Any, _Answer]] = []


def _computes(answer: _Answer) -> Callable[[Any], None]:
    """`answer` gives the start of y. Two programs of two warps run."""
    return lambda function: _KERNELS.append((triton.jit(function), answer))


@_computes(lambda a, b: a[:1024] + b[:1024])
def add(y, a, b, n, s):
    at = tl.program_id(0) * 512 + tl.arange(0, 512)
    tl.store(y + at, tl.load(a + at) + tl.load(b + at))


@_computes(lambda a, b: np.maximum(a[3:195], 0))
def masked_relu(y, a, b, n, s):
    at = tl.program_id(0) * 128 + tl.arange(0, 128)
    tl.store(y + at, tl.maximum(tl.load(a + at + s, at < n * s, 0.0), 0.0), at < n * s)


@_computes(lambda a, b: (e := np.exp(a[:512].reshape(2, -1))) / e.sum(axis=1, keepdims=True))
def softmax(y, a, b, n, s):
    at = tl.program_id(0) * 256 + tl.arange(0, 256)
    x = tl.load(a + at)
    e = tl.exp(x - tl.max(x, 0))
    tl.store(y + at, e / tl.sum(e, 0))


@_computes(
    lambda a, b: ((x := a[:512].reshape(2, -1)) - x.mean(1)[:, None]) / np.sqrt(x.var(1)[:, None] + 1e-5) * b[:256]
)
def layer_norm(y, a, b, n, s):
    at = tl.arange(0, 256)
    x = tl.load(a + tl.program_id(0) * 256 + at)
    x -= tl.sum(x, 0) / 256
    tl.store(y + tl.program_id(0) * 256 + at, x / tl.sqrt(tl.sum(x * x, 0) / 256 + 1e-5) * tl.load(b + at))


@_computes(lambda a, b: a[:512].reshape(2, -1).cumsum(axis=1))
def running_total(y, a, b, n, s):
    at = tl.program_id(0) * 256 + tl.arange(0, 256)
    tl.store(y + at, tl.cumsum(tl.load(a + at), 0))


@_computes(lambda a, b: a[:512].reshape(2, 16, 16) @ b[:512].reshape(2, 16, 16))
def matmul(y, a, b, n, s):
    at = tl.program_id(0) * 256 + tl.arange(0, 16)[:, None] * 16 + tl.arange(0, 16)[None, :]
    tl.store(y + at, tl.dot(tl.load(a + at), tl.load(b + at), input_precision="ieee"))


@_computes(lambda a, b: a[:768].reshape(3, 256).sum(axis=0))
def column_sums(y, a, b, n, s):
    at = tl.program_id(0) * 128 + tl.arange(0, 128)
    total = tl.zeros([128], tl.float32)
    for row in range(s):
        total += tl.load(a + row * 256 + at)
    tl.store(y + at, total)


@_computes(lambda a, b: a[:512].astype(np.float16) * b[:512].astype(np.float16))
def half_product(y, a, b, n, s):
    at = tl.program_id(0) * 256 + tl.arange(0, 256)
    tl.store(y + at, (tl.load(a + at).to(tl.float16) * tl.load(b + at).to(tl.float16)).to(tl.float32))


@_computes(lambda a, b: a[:256:2] * a[1:256:2])
def pair_products(y, a, b, n, s):
    at = tl.program_id(0) * 64 + tl.arange(0, 64)
    tl.store(y + at, tl.load(a + 2 * at) * tl.load(a + 2 * at + 1))


def compiled() -> list[tuple[str, str, str, int, _Answer]]:
    """Each kernel's label, entry, PTX, dynamic shared bytes and answer: as it is, and told of aligned pointers."""
    found = []
    for kernel, answer in _KERNELS:
        for suffix, attributes in (("", {}), ("_aligned", {(at,): [["tt.divisibility", 16]] for at in range(3)})):
            source = triton.compiler.ASTSource(kernel, _SIGNATURE, attrs=attributes)
            binary = triton.compile(source, target=GPUTarget("cuda", 80, 32), options={"num_warps": 2})
            name = binary.metadata.name
            found.append((f"triton_{name}{suffix}", name, binary.asm["ptx"], binary.metadata.shared, answer))
    return found

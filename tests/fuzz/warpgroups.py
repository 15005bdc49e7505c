"""Random products for sm_90's wgmma and TMA. Their matrices' rows are aligned, but their tiles seldom divide them."""

import dataclasses
import random
from collections.abc import Callable
from typing import Any

import kernelgen as kg
from kernelgen import library
from kernelgen.compute.operator import Operator
from kernelgen.compute.tracing import trace
from kernelgen.expr.dtypes import QUARTERS, size_of
from kernelgen.machine import Gpu
from tests.fuzz.products import gpu_of

DTYPES = ("float16", "float16", "bfloat16", "int8", *QUARTERS, "float32")
_FREE = (2, 7, 24, 64, 67, 128, 130, 200, 256)
_WHOLE = (-2, -1, 0, 1, 2)  # which every type multiplies and sums exactly


class _Products:
    """Each method gives one kind of operator."""

    def __init__(self, generator: random.Random, dtype: str) -> None:
        self._choose, self._dtype, self._wide = generator.choice, dtype, "int32" if dtype == "int8" else "float32"
        self._other = self._choose({"int8": ["int8", "uint8"], **dict.fromkeys(QUARTERS, QUARTERS)}.get(dtype, [dtype]))
        self._depth = self._aligned(1, 3, 4, 8, 9, 16, 17, 32, 40, 66)

    def _aligned(self, *pieces: int) -> int:
        return self._choose(pieces or (1, 2, 3, 5, 8, 12, 16, 17, 32)) * 16 // size_of(self._dtype)

    def _input(self, name: str, *shape: int, dtype: str | None = None) -> kg.Tensor:
        return kg.placeholder(shape, dtype or self._dtype, name=name)

    def _sum(self, a: Any, b: Any, axis: Any) -> Any:
        return kg.sum(kg.cast(a, self._wide) * kg.cast(b, self._wide), axis)

    def _matrix(self, name: str, dtype: str, *batch: int) -> tuple[kg.Tensor, int, Callable[..., Any]]:
        """Stored either way round. Also gives its length across the depth, and a function of that and the depth."""
        order = self._choose([1, -1])
        across = self._choose(_FREE) if order == 1 else self._aligned()
        tensor = self._input(name, *batch, *(across, self._depth)[::order], dtype=dtype)
        return tensor, across, lambda i, k, *outer: tensor[*outer, *(i, k)[::order]]

    def matmul(self) -> list[kg.Tensor]:
        return library.matmul(self._choose(_FREE), self._aligned(), self._depth, self._dtype)

    def conv2d(self) -> list[kg.Tensor]:
        n, h, w, f = map(self._choose, ([1, 2], [4, 8, 9], [4, 7, 16], _FREE[:6]))
        r, stride, pad = self._choose([(3, 1, 1), (3, 2, 1), (3, 1, 0), (2, 1, 1), (1, 1, 0)])
        return library.conv2d(n, self._aligned(1, 2, 4), h, w if r > 1 else 16, f, r, r, stride, pad, self._dtype)

    def dense_layer(self) -> list[kg.Tensor]:
        """A batch that shares its weights, with a bias, a residual and an activation."""
        batch, k = self._choose([1, 2, 3]), kg.reduce_axis(self._depth)
        (a, m, left), (b, n, right) = self._matrix("a", self._dtype, batch), self._matrix("b", self._other)
        bias, residual = self._input("bias", n, dtype=self._wide), self._input("residual", batch, m, n)
        result = self._choose([self._wide, self._dtype, "float64" if "float" in self._dtype else "int16"])
        activation: Callable[[Any], Any] = self._choose(
            [lambda x: kg.maximum(x, 0), lambda x: kg.where(x < 0, x, 3 * x - 1)]
        )

        def element(h: Any, i: Any, j: Any) -> Any:
            total = self._sum(left(i, k, h), right(j, k), k) + bias[j] + kg.cast(residual[h, i, j], self._wide)
            return kg.cast(activation(total), result)

        return [a, b, bias, residual, kg.compute((batch, m, n), element)]

    def attention_scores(self) -> list[kg.Tensor]:
        """The heads lie between the rows and the depth, and the result is masked."""
        heads, m, n, k = self._choose([2, 3]), self._choose(_FREE[:7]), self._choose(_FREE), kg.reduce_axis(self._depth)
        q, key = self._input("q", m, heads, self._depth), self._input("key", n, heads, self._depth, dtype=self._other)
        scores = kg.compute((heads, m, n), lambda h, i, j: self._sum(q[i, h, k], key[j, h, k], k))
        return [q, key, kg.compute(scores.shape, lambda h, i, j: kg.where(j <= i, scores[h, i, j], -9))]

    def computed_operand(self) -> list[kg.Tensor]:
        """One is a part of a larger matrix, and the other is looked up, shifted or masked."""
        m, n, k = self._choose(_FREE), self._choose(_FREE), kg.reduce_axis(self._depth)
        top, left = self._choose([0, 3]), self._choose([0, 1, 16])
        a, b = self._input("a", m + 5, self._depth + 32), self._input("b", n, self._depth)
        picks = kg.placeholder((n,), "int32", name="picks", range=(0, n - 1))
        right: Callable[[Any], Any] = self._choose(
            [
                lambda j: b[picks[j] % n, k],
                lambda j: kg.where(j >= 1, b[j - 1, k], 0),
                lambda j: kg.where(k <= j, b[j, k], 0),
            ]
        )
        return [a, b, picks, kg.compute((m, n), lambda i, j: self._sum(a[i + top, k + left], right(j), k))]

    def two_layers(self) -> list[kg.Tensor]:
        """The second reads the first from scratch memory."""
        (a, m, left), hidden = self._matrix("a", self._dtype), self._aligned(1, 4, 9)
        b, c = self._input("b", hidden, self._depth), self._input("c", self._choose(_FREE[:6]), hidden)
        k, h = kg.reduce_axis(self._depth), kg.reduce_axis(hidden)
        inner = kg.compute(
            (m, hidden), lambda i, j: kg.cast(kg.minimum(kg.abs(self._sum(left(i, k), b[j, k], k)), 3), self._dtype)
        )
        return [a, b, c, kg.compute((m, c.shape[0]), lambda i, j: self._sum(inner[i, h], c[j, h], h))]


KINDS = ("matmul", "dense_layer", "conv2d", "attention_scores", "computed_operand", "dense_layer", "two_layers")


def random_warpgroup_product(generator: random.Random, seed: int) -> tuple[Operator, Gpu]:
    """Neighbouring seeds differ in kind and in dtype. A GPU with few multiprocessors gives a block several tiles."""
    dtype = DTYPES[(seed + seed // len(KINDS)) % len(DTYPES)]
    operator = trace(getattr(_Products(generator, dtype), KINDS[seed % len(KINDS)])())
    gpu = dataclasses.replace(gpu_of(90), multiprocessors=generator.choice([1, 2, 2, 4, 132]))
    arguments = tuple(
        each
        if each.is_output or each.range
        else dataclasses.replace(each, values=_WHOLE[2 * (each.dtype == "uint8") :])
        for each in operator.arguments
    )
    return dataclasses.replace(operator, arguments=arguments, allows_tf32=dtype == "float32"), gpu

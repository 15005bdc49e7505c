"""The built-in operators. They are written as a user would write them, and get no other treatment."""

from collections.abc import Callable, Mapping
from typing import Any

import kernelgen as kg
from kernelgen.errors import DefinitionError
from kernelgen.expr.dtypes import QUARTERS
from kernelgen.sparse.definition import int6_sparse_matmul


def _product(a: Any, b: Any) -> Any:
    """Integers of less than 32 bits are multiplied and summed in int32, and 8-bit floats in float32."""
    if a.dtype in QUARTERS:
        return kg.cast(a, "float32") * kg.cast(b, "float32")
    if a.dtype in ("int8", "uint8", "int16", "uint16"):
        return kg.cast(a, "int32") * kg.cast(b, "int32")
    return a * b


def matmul(M: int, N: int, K: int, dtype: str = "float32") -> list[kg.Tensor]:
    a, b = kg.placeholder((M, K), dtype, name="A"), kg.placeholder((K, N), dtype, name="B")
    k = kg.reduce_axis(K, name="k")
    return [a, b, kg.compute((M, N), lambda m, n: kg.sum(_product(a[m, k], b[k, n]), axis=k), name="C")]


def conv2d(
    N: int, C: int, H: int, W: int, F: int, R: int, S: int, stride: int, pad: int, dtype: str = "float32"
) -> list[kg.Tensor]:
    if stride < 1 or pad < 0:
        raise DefinitionError(f"stride must be at least 1 and pad at least 0, not {stride} and {pad}")
    if H + 2 * pad < R or W + 2 * pad < S:
        raise DefinitionError(f"the output is empty: a {R}x{S} filter does not fit a {H}x{W} image with pad {pad}")
    x, kernel = kg.placeholder((N, C, H, W), dtype, name="X"), kg.placeholder((F, C, R, S), dtype, name="K")
    padded = kg.compute(
        (N, C, H + 2 * pad, W + 2 * pad),
        lambda n, c, h, w: kg.where(kg.all(h >= pad, h < H + pad, w >= pad, w < W + pad), x[n, c, h - pad, w - pad], 0),
        name="padded",
    )
    c, r, s = kg.reduce_axis(C, name="c"), kg.reduce_axis(R, name="r"), kg.reduce_axis(S, name="s")
    y = kg.compute(
        (N, F, (H + 2 * pad - R) // stride + 1, (W + 2 * pad - S) // stride + 1),
        lambda n, f, h, w: kg.sum(
            _product(padded[n, c, h * stride + r, w * stride + s], kernel[f, c, r, s]), axis=[c, r, s]
        ),
        name="Y",
    )
    return [x, kernel, y]


def _precise(dtype: str) -> str:
    """For what a row's elements share: rounding that to 16 bits would shift them all."""
    if "float" not in dtype:
        raise DefinitionError(f"it is for floats, not {dtype}")
    return "float64" if dtype == "float64" else "float32"


def softmax(R: int, C: int, dtype: str = "float32") -> list[kg.Tensor]:
    x, k, wide = kg.placeholder((R, C), dtype, name="X"), kg.reduce_axis(C, name="k"), _precise(dtype)
    top = kg.compute((R,), lambda r: kg.max(kg.cast(x[r, k], wide), axis=k), name="top")
    power = kg.compute((R, C), lambda r, c: kg.exp(kg.cast(x[r, c], wide) - top[r]), name="power")
    scale = kg.compute((R,), lambda r: 1 / kg.sum(power[r, k], axis=k), name="scale")
    return [x, kg.compute((R, C), lambda r, c: kg.cast(power[r, c] * scale[r], dtype), name="Y")]


def layer_norm(R: int, C: int, dtype: str = "float32") -> list[kg.Tensor]:
    x, k, wide = kg.placeholder((R, C), dtype, name="X"), kg.reduce_axis(C, name="k"), _precise(dtype)
    gamma, beta = kg.placeholder((C,), dtype, name="gamma"), kg.placeholder((C,), dtype, name="beta")
    mean = kg.compute((R,), lambda r: kg.sum(kg.cast(x[r, k], wide), axis=k) / C, name="mean")
    centred = kg.compute((R, C), lambda r, c: kg.cast(x[r, c], wide) - mean[r], name="centred")
    scale = kg.compute((R,), lambda r: 1 / kg.sqrt(kg.sum(centred[r, k] ** 2, axis=k) / C + 1e-5), name="scale")
    y = kg.compute(
        (R, C),
        lambda r, c: kg.cast(centred[r, c] * scale[r] * kg.cast(gamma[c], wide) + kg.cast(beta[c], wide), dtype),
        name="Y",
    )
    return [x, gamma, beta, y]


OPERATORS: Mapping[str, Callable[..., list[kg.Tensor]]] = {
    "matmul": matmul,
    "conv2d": conv2d,
    "softmax": softmax,
    "layer_norm": layer_norm,
    "int6_sparse_matmul": int6_sparse_matmul,
}

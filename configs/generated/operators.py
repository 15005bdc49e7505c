"""Operators that no library has a kernel for."""

import math

import kernelgen as kg


def distances(M: int, N: int, D: int) -> list[kg.Tensor]:
    """The Euclidean distance from each of M points to each of N."""
    x, y, d = kg.placeholder((M, D), name="x"), kg.placeholder((N, D), name="y"), kg.reduce_axis(D, name="d")
    return [x, y, kg.compute((M, N), lambda i, j: kg.sqrt(kg.sum((x[i, d] - y[j, d]) ** 2, axis=d)), name="distance")]


def dilate(H: int, W: int, R: int) -> list[kg.Tensor]:
    """Grey-scale dilation by an R x R structuring element, where that fits within the image."""
    image, element = kg.placeholder((H, W), name="image"), kg.placeholder((R, R), name="element")
    r, s = kg.reduce_axis(R, name="r"), kg.reduce_axis(R, name="s")
    shape = (H - R + 1, W - R + 1)
    return [
        image,
        element,
        kg.compute(shape, lambda y, x: kg.max(image[y + r, x + s] + element[r, s], axis=[r, s]), name="out"),
    ]


def _blurred(image: kg.Tensor, name: str) -> kg.Tensor:
    h, w = image.shape
    across = kg.compute((h, w - 2), lambda y, x: image[y, x] + 2 * image[y, x + 1] + image[y, x + 2], name=f"{name}_x")
    return kg.compute(
        (h - 2, w - 2), lambda y, x: (across[y, x] + 2 * across[y + 1, x] + across[y + 2, x]) * 0.0625, name=name
    )


def blurs(H: int, W: int) -> list[kg.Tensor]:
    """Three separable 3 x 3 binomial blurs in a chain."""
    image = kg.placeholder((H, W), name="image")
    return [image, _blurred(_blurred(_blurred(image, "once"), "twice"), "out")]


def dense_gelu(M: int, N: int, K: int, dtype: str = "float32") -> list[kg.Tensor]:
    """GELU(x w + bias)."""
    x, w = kg.placeholder((M, K), dtype, name="x"), kg.placeholder((K, N), dtype, name="w")
    bias, k = kg.placeholder((N,), dtype, name="bias"), kg.reduce_axis(K, name="k")

    def gelu(m: int, n: int) -> object:
        z = kg.sum(x[m, k] * w[k, n], axis=k) + bias[n]
        return 0.5 * z * (1 + kg.erf(z * math.sqrt(0.5)))

    return [x, w, bias, kg.compute((M, N), gelu, name="y")]


def causal_attention(H: int, L: int, D: int) -> list[kg.Tensor]:
    """H heads, in which each of L queries attends to the keys up to its own."""
    q, k, v = (kg.placeholder((H, L, D), name=name) for name in "qkv")
    c, n = kg.reduce_axis(D, name="c"), kg.reduce_axis(L, name="n")
    score = kg.compute(
        (H, L, L), lambda h, i, j: kg.where(j <= i, kg.sum(q[h, i, c] * k[h, j, c], c) / math.sqrt(D), -math.inf)
    )
    top = kg.compute((H, L), lambda h, i: kg.max(score[h, i, n], n))
    weight = kg.compute((H, L, L), lambda h, i, j: kg.exp(score[h, i, j] - top[h, i]))
    total = kg.compute((H, L), lambda h, i: kg.sum(weight[h, i, n], n))
    y = kg.compute((H, L, D), lambda h, i, d: kg.sum(weight[h, i, n] * v[h, n, d], n) / total[h, i], name="y")
    return [q, k, v, y]

"""The cases of `benchmarks.operators.versus_libraries`, and how each peer computes them."""

import math
import random
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view
from torch.nn import functional

from benchmarks import CONFIGS
from benchmarks.measuring import aligned
from farm.records.candidate import assignments
from farm.workers.arrays import Array

Peers = Mapping[str, Callable[[], Any]]
_OPERATORS = CONFIGS / "generated" / "operators.py"


@dataclass(frozen=True)
class Case:
    op: str
    shape: dict[str, int]
    peers: Callable[..., Peers]  # of the shape and the inputs

    def __str__(self) -> str:
        return f"{self.op.rpartition(':')[2]} {assignments(self.shape)}"


def _matmul(_: object, a: Array, b: Array) -> Peers:
    out = aligned(a @ b)
    x, y, z = map(torch.from_numpy, (a, b, out))
    return {"OpenBLAS": lambda: np.matmul(a, b, out=out), "torch": lambda: torch.mm(x, y, out=z)}


def _conv2d(shape: Mapping[str, int], x: Array, kernel: Array) -> Peers:
    """OpenBLAS gets the image as columns, which for a 1 x 1 filter takes no copy."""
    stride, pad, (filters, _, r, s) = shape["stride"], shape["pad"], kernel.shape
    image, weights = torch.from_numpy(x), torch.from_numpy(kernel)

    def by_columns() -> Array:
        padded = np.pad(x, [(0, 0), (0, 0), (pad, pad), (pad, pad)]) if pad else x
        windows = sliding_window_view(padded, (r, s), (2, 3))[:, :, ::stride, ::stride].transpose(0, 1, 4, 5, 2, 3)
        product: Array = kernel.reshape(filters, -1) @ windows.reshape(len(x), kernel[0].size, -1)
        return product

    return {"OpenBLAS": by_columns, "torch": lambda: functional.conv2d(image, weights, stride=stride, padding=pad)}


def _softmax(_: object, x: Array) -> Peers:
    rows, out = torch.from_numpy(x), torch.from_numpy(aligned(x))
    return {"torch": lambda: torch.softmax(rows, 1, out=out)}


def _layer_norm(_: object, *arrays: Array) -> Peers:
    x, gamma, beta = map(torch.from_numpy, arrays)
    return {"torch": lambda: functional.layer_norm(x, gamma.shape, gamma, beta)}


def _distances(_: object, x: Array, y: Array) -> Peers:
    def by_rows() -> Array:
        """A few rows at a time, which is faster than one broadcast."""
        gaps = (x[at : at + 2, None] - y for at in range(0, len(x), 2))
        return np.asarray(np.sqrt(np.concatenate([np.einsum("ijk,ijk->ij", each, each) for each in gaps])))

    return {"NumPy": by_rows}


def _dilate(_: object, image: Array, element: Array) -> Peers:
    height, width = (size - len(element) + 1 for size in image.shape)
    out, term = np.empty((2, height, width), np.float32)

    def by_shifts() -> Array:
        out.fill(-np.inf)
        for (r, s), weight in np.ndenumerate(element):
            np.maximum(out, np.add(image[r : r + height, s : s + width], weight, out=term), out=out)
        return np.asarray(out)

    return {"NumPy": by_shifts}


def _blurs(_: object, image: Array) -> Peers:
    def by_slices() -> Array:
        out = image
        for _ in range(3):
            across = out[:, :-2] + 2 * out[:, 1:-1] + out[:, 2:]
            out = (across[:-2] + 2 * across[1:-1] + across[2:]) * 0.0625
        return out

    return {"NumPy": by_slices}


def _dense_gelu(_: object, *arrays: Array) -> Peers:
    x, w, bias = map(torch.from_numpy, arrays)
    return {"torch": lambda: functional.gelu(torch.addmm(bias, x, w))}


def _convolution(*sizes: int) -> Case:
    return Case("conv2d", dict(zip("N C H W F R S stride pad".split(), sizes, strict=True)), _conv2d)


def _between(generator: random.Random, low: int, high: int) -> int:
    """Evenly in its logarithm."""
    return round(math.exp(generator.uniform(math.log(low), math.log(high))))


def random_case(seed: int, number: int) -> Case:
    """Matmuls and convolutions in turn, of 2 MFLOP to 4 GFLOP. No size is rounded to a multiple of anything."""
    generator = random.Random(f"{seed} {number}")
    while True:
        if number % 2 == 0:
            m, n, k = _between(generator, 4, 2048), _between(generator, 32, 4096), _between(generator, 32, 4096)
            case, products = Case("matmul", {"M": m, "N": n, "K": k}, _matmul), m * n * k
        else:
            channels, side, filters = (_between(generator, *ends) for ends in ((3, 512), (7, 128), (16, 512)))
            batch, taps, stride = map(generator.choice, ((1, 1, 1, 2, 4), (1, 1, 3, 3, 3, 5, 7), (1, 1, 2)))
            case = _convolution(batch, channels, side, side, filters, taps, taps, stride, taps // 2)
            products = batch * channels * filters * (taps * -(-side // stride)) ** 2
        if 1e6 <= products <= 2e9:
            return case


LIBRARY = (
    Case("matmul", {"M": 1024, "N": 1024, "K": 1024}, _matmul),  # BERT-large's projections, at 1,024 tokens
    Case("matmul", {"M": 197, "N": 2304, "K": 768}, _matmul),  # ViT-B/16's queries, keys and values
    Case("matmul", {"M": 197, "N": 197, "K": 64}, _matmul),  # one of its heads' scores
    Case("matmul", {"M": 4, "N": 3072, "K": 768}, _matmul),  # GPT-2's MLP, decoding four sequences
    _convolution(1, 256, 56, 56, 64, 1, 1, 1, 0),  # these five are ResNet-50's
    _convolution(1, 64, 56, 56, 64, 3, 3, 1, 1),
    _convolution(1, 512, 7, 7, 512, 3, 3, 1, 1),
    _convolution(1, 128, 56, 56, 128, 3, 3, 2, 1),
    _convolution(1, 3, 224, 224, 64, 7, 7, 2, 3),
    Case("softmax", {"R": 2364, "C": 197}, _softmax),  # ViT-B/16's attention
    Case("softmax", {"R": 8, "C": 50257}, _softmax),  # GPT-2's vocabulary
    Case("layer_norm", {"R": 512, "C": 2047}, _layer_norm),
)
CUSTOM = (
    Case(f"{_OPERATORS}:distances", {"M": 1000, "N": 1000, "D": 64}, _distances),
    Case(f"{_OPERATORS}:dilate", {"H": 1080, "W": 1920, "R": 5}, _dilate),
    Case(f"{_OPERATORS}:blurs", {"H": 1080, "W": 1920}, _blurs),
    Case(f"{_OPERATORS}:dense_gelu", {"M": 197, "N": 3072, "K": 768}, _dense_gelu),
)

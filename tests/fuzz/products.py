"""Random operators that belong on tensor cores, at shapes that their tiles seldom divide."""

import random
from dataclasses import dataclass
from typing import Any

import numpy as np

import kernelgen as kg
from farm.search.expression import Expression
from farm.search.space import Space
from kernelgen import int6, library
from kernelgen.compute.operator import Operator
from kernelgen.compute.tracing import trace
from kernelgen.machine import Gpu
from kernelgen.sparse.definition import int6_sparse_matmul
from kernelgen.sparse.kernel import SparseKernel
from ptxopt.emulator.architectures import ARCHITECTURES
from tests.fuzz import running

SIZES = (2, 7, 16, 17, 24, 31, 40, 64, 67, 72, 96, 130)
DEPTHS = (3, 16, 31, 48, 64, 72, 97, 128, 160, 264, 520)


def gpu_of(capability: int) -> Gpu:
    known = ARCHITECTURES[f"sm_{capability}"]
    return Gpu(capability, known.multiprocessors, shared_bytes=known.shared_kibibytes << 10)


def _batched(generator: random.Random, dtype: str) -> list[kg.Tensor]:
    """Either operand may be transposed, and there is an epilogue."""
    batch, m, n, depth = generator.choice([1, 3]), *generator.choices(SIZES[:9], k=2), generator.choice(DEPTHS)
    orders, wide = [generator.choice([1, -1]) for _ in "ab"], "float32" if "float" in dtype else "int32"
    a = kg.placeholder((batch, *(m, depth)[:: orders[0]]), dtype, name="a")
    b = kg.placeholder(
        (depth, n)[:: orders[1]], dtype if wide == "float32" else generator.choice(["int8", "uint8"]), name="b"
    )
    bias, k, result = kg.placeholder((n,), wide, name="bias"), kg.reduce_axis(depth), generator.choice([wide, dtype])

    def element(h: Any, i: Any, j: Any) -> Any:
        product = kg.cast(a[h, *(i, k)[:: orders[0]]], wide) * kg.cast(b[(k, j)[:: orders[1]]], wide)
        return kg.cast(kg.maximum(kg.sum(product, k) + bias[j], 0), result)

    return [a, b, bias, kg.compute((batch, m, n), element)]


def convolution(
    sizes: str,
    layouts: str,
    dtype: str,
    stride: int = 1,
    pad: int = 1,
    dilation: int = 1,
    summed: str = "crs",
) -> list[kg.Tensor]:
    """As a user might write it. `sizes` is like "n2 g1 c8 h9 w9 f16 r3 s3", and `layouts` like "nhwc frsc nhwf".

    Those are of the image, the weights and the result. The image's channels are those of all groups.
    """
    size, wide = {each[0]: int(each[1:]) for each in sizes.split()}, "float32" if "float" in dtype else "int32"
    image, weights, result = layouts.split()
    x = kg.placeholder(tuple(size[its] * (size["g"] if its == "c" else 1) for its in image), dtype, name="x")
    kernel = kg.placeholder(tuple(size[its] for its in "g" + weights), dtype, name="kernel")
    depth = {its: kg.reduce_axis(size[its], name=its) for its in summed}
    out = size | {
        its: (size[its] + 2 * pad - dilation * (size[tap] - 1) - 1) // stride + 1 for its, tap in ("hr", "ws")
    }

    def element(g: Any, i: Any, j: Any, k: Any, m: Any) -> Any:
        at = dict(zip(result, (i, j, k, m), strict=True)) | depth
        h, w = (at[its] * stride + at[tap] * dilation - pad for its, tap in ("hr", "ws"))
        place = at | {"h": h, "w": w, "c": g * size["c"] + at["c"]}
        pixel = kg.where(kg.all(h >= 0, h < size["h"], w >= 0, w < size["w"]), x[tuple(map(place.get, image))], 0)
        product = kg.cast(pixel, wide) * kg.cast(kernel[g, *map(at.get, weights)], wide)
        return kg.sum(product, list(depth.values()))

    return [x, kernel, kg.compute(tuple(out[its] for its in "g" + result), element, name="y")]


def _any_convolution(generator: random.Random, dtype: str) -> list[kg.Tensor]:
    choices = {"n": [1, 2], "g": [1, 1, 2], "c": [2, 3, 6, 8, 12, 16, 21, 32], "h": [6, 7, 8], "w": [5, 6, 8, 12]}
    choices |= {"f": [7, 16, 24, 36], "r": [1, 2, 3], "s": [1, 3]}
    sizes = " ".join(f"{name}{generator.choice(each)}" for name, each in choices.items())
    layouts = generator.choice(
        ["nchw fcrs nfhw", "nhwc frsc nhwf", "nhwc rscf nhwf", "nhwc fcrs nfhw", "chwn crsf fhwn"]
    )
    stride, pad, dilation = (generator.choice(each) for each in ([1, 1, 2], [0, 1, 2], [1, 1, 2]))
    return convolution(sizes, layouts, dtype, stride, pad, dilation, "".join(generator.sample("crs", 3)))


def random_product(generator: random.Random, gpu: Gpu) -> Operator:
    dtype = generator.choice(["float16", "float16", "int8", *["bfloat16"] * (gpu.capability >= 80)])
    match generator.choice(["matmul", "matmul", "batched", "conv2d", "convolution"]):
        case "matmul":
            return trace(
                library.matmul(generator.choice(SIZES), generator.choice(SIZES), generator.choice(DEPTHS), dtype)
            )
        case "batched":
            return trace(_batched(generator, dtype))
        case "convolution":
            return trace(_any_convolution(generator, dtype))
    n, c, h, w, f = (generator.choice(each) for each in ([1, 2], [2, 3, 8, 16], [5, 8, 9], [4, 7, 8], SIZES[:8]))
    r = generator.choice([1, 3])
    return trace(library.conv2d(n, c, h, w, f, r, r, generator.choice([1, 2]), generator.choice([0, 1]), dtype))


@dataclass(frozen=True)
class SparseCase:
    shape: tuple[int, int, int]
    pattern: str
    activations: tuple[int, int]
    gpu: Gpu
    seed: int

    def check(self, **given: Any) -> None:
        """From dense weights through the packing to the kernel, against NumPy's product."""
        (m, n, k), generator = self.shape, np.random.default_rng(self.seed)
        kernel = SparseKernel(trace(int6_sparse_matmul(m, n, k, "int8", self.pattern, self.activations)), self.gpu)
        derived = kernel.space()
        config = Space(derived.parameters, list(map(Expression, derived.constraints))).sample(random.Random(self.seed))
        weights = int6.prune(generator.integers(-32, 32, (m, k)), self.pattern)
        x = generator.integers(*self.activations, (n, k), np.int8, endpoint=True)
        inputs = {**int6.pack(weights, self.pattern)._asdict(), "X": x}
        found, _ = running.run_cuda(
            kernel.source("kernel", config | given), kernel.operator, inputs, self.gpu.capability
        )
        np.testing.assert_array_equal(found["Y"], weights @ x.T.astype(np.int64))


def random_sparse_case(generator: random.Random) -> SparseCase:
    shape = (generator.choice([1, *SIZES]), generator.choice([1, *SIZES]), generator.choice(DEPTHS))
    pattern, activations = generator.choice(
        [("2:4", (-128, 127)), ("4:8", (-128, 127)), ("4:8", (-8, 7)), ("4:8", (0, 15))]
    )
    return SparseCase(
        shape, pattern, activations, gpu_of(generator.choice([80, 86, 86, 89, 90, 120])), generator.getrandbits(32)
    )

"""Seeded random ONNX graphs that move, merge and count their batch. ONNX Runtime says whether their samples meet."""

import random
from pathlib import Path

import numpy as np

from farm.models.network import Network
from farm.models.options import CompileOptions
from kernelgen.graph.nodes import ModelError
from tests.support.networks import Net, runtime_session

_SAMPLE = (2, 3, 4)
_BATCHES = (2, 3, 7, 12)


def _step(net: Net, draw: random.Random, x: str, sizes: list[int], at: int) -> tuple[str, list[int], int]:
    """`sizes` is the shape for one sample, and `at` the axis that grows."""
    axis, rank = draw.randrange(len(sizes)), len(sizes)
    match draw.choice(["transpose", "merge", "split", "twice", "half", "along", "count"][: draw.choice([5, 5, 7])]):
        case "transpose":
            order = draw.sample(range(rank), rank)
            return net.op("Transpose", x, perm=order), [sizes[each] for each in order], order.index(at)
        case "merge" if axis + 1 < rank:
            sizes, at = [*sizes[:axis], sizes[axis] * sizes[axis + 1], *sizes[axis + 2 :]], at - (at > axis)
        case "split":
            factor = draw.choice([each for each in range(1, sizes[axis] + 1) if sizes[axis] % each == 0])
            sizes = [*sizes[:axis], factor, sizes[axis] // factor, *sizes[axis + 1 :]]
            at += draw.randrange(2) if at == axis else at > axis
        case "twice":
            doubled = [size * (1 + (place == axis)) for place, size in enumerate(sizes)]
            return net.op("Concat", x, net.op("Neg", x), axis=axis), doubled, at
        case "half" if sizes[axis] % 2 == 0:
            middle = net.op("Div", net.op("Shape", x, start=axis, end=axis + 1), [2])
            bounds = draw.choice([([0], middle, [1]), (middle, [2**62], [1]), ([1], [2**62], [2])])
            halved = [size // (1 + (place == axis)) for place, size in enumerate(sizes)]
            return net.op("Slice", x, *bounds[:2], [axis], bounds[2]), halved, at
        case "along":
            return net.op("Sub", x, net.op("ReduceMax", x, [axis])), sizes, at
        case "count":
            size = net.op("Cast", net.op("Shape", x, start=axis, end=axis + 1), to=1)
            return net.op("Mul", x, net.op(draw.choice(["Min", "Max"]), size, draw.choice([1.0, 9.0]))), sizes, at
    return net.op("Reshape", x, [-1 if place == at else size for place, size in enumerate(sizes)]), sizes, at


def _are_apart(path: Path, axis: int) -> bool:
    session, generator = runtime_session(path, is_optimized=False), np.random.default_rng(0)
    for batch in _BATCHES:
        x = generator.normal(size=(batch, *_SAMPLE)).astype(np.float32)
        alone = np.concatenate([session.run(None, {"x": each[None]})[0] for each in x], axis)
        if not np.array_equal(session.run(None, {"x": x})[0], alone):
            return False
    return True


def verdicts(seed: int, folder: Path) -> tuple[bool, bool]:
    """Whether the compiler runs the batch in slices, and whether that gives ONNX Runtime's results."""
    draw, net = random.Random(seed), Net(seed)
    x, sizes, at = net.input("x", ["N", *_SAMPLE]), [1, *_SAMPLE], 0
    for _ in range(draw.randint(1, 8)):
        x, sizes, at = _step(net, draw, x, sizes, at)
    are_apart = _are_apart(path := net.save(folder / "graph.onnx", x), at)
    try:
        Network(CompileOptions(path, folder, batches=(1,)))
    except ModelError:
        return False, are_apart
    return True, are_apart

"""Seeded random ONNX graphs, through the graph passes and against ONNX Runtime."""

import math
import random
from pathlib import Path

import numpy as np

from farm.models.network import Network
from farm.models.options import CompileOptions
from farm.workers.arrays import Array
from kernelgen.compute.evaluator import dtype_named, evaluate
from kernelgen.compute.operator import Operator
from kernelgen.expr.nodes import Buffer
from kernelgen.graph.flow import Flow
from kernelgen.graph.int8 import Grid, Probe, add_probes
from kernelgen.graph.memory import plan_memory
from kernelgen.graph.steps import base_of, steps_of
from kernelgen.machine import Cpu, Gpu, Machine
from tests.support.networks import Net, compiled, require_agreement

Value = tuple[str, tuple[int, ...]]  # its name, and its shape without the batch
_MACHINES: tuple[Machine, ...] = (Cpu(), Cpu(64, 32), Gpu())
_SIZES = (1, 2, 3, 5, 8, 12, 16, 17, 24, 33, 70)


def _image_step(net: Net, draw: random.Random, x: str, shape: tuple[int, ...]) -> Value:
    (channels, *plane), size, stride = shape, draw.choice([1, 3, 3]), draw.choice([1, 1, 2])
    smaller = [-(-each // stride) for each in plane]
    match draw.choice(["conv", "conv", "conv", "grouped", "pool", "mean", "norm"]):
        case "conv":
            y = net.conv(x, channels, filters := draw.choice(_SIZES), size, stride)
            return net.batch_norm(y, filters) if draw.random() < 0.5 else y, (filters, *smaller)
        case "grouped":
            group = draw.choice([each for each in range(1, channels + 1) if channels % each == 0])
            return net.conv(x, channels, filters := group * draw.choice([1, 1, 2, 8]), size, stride, group), (
                filters,
                *smaller,
            )
        case "pool":
            window = {"kernel_shape": [size] * 2, "strides": [stride] * 2, "pads": [size // 2] * 4}
            return net.op(draw.choice(["MaxPool", "AveragePool"]), x, name="", **window), (channels, *smaller)
        case "mean":
            return net.op("GlobalAveragePool", x), (channels, 1, 1)
    return net.batch_norm(x, channels), shape


def _moved(net: Net, draw: random.Random, x: str, shape: tuple[int, ...]) -> Value:
    at = draw.randrange(len(shape))
    match draw.choice(["transpose", "reshape", "reshape", "slice", "concat"]):
        case "transpose":
            order = draw.sample(range(len(shape)), len(shape))
            return net.op("Transpose", x, perm=[0, *(each + 1 for each in order)]), tuple(shape[each] for each in order)
        case "slice":
            start, step = draw.randrange(shape[at]), draw.choice([1, 2])
            size = len(range(start, shape[at], step))
            return net.op("Slice", x, [start], [9999], [at + 1], [step]), (*shape[:at], size, *shape[at + 1 :])
        case "concat":
            return net.op("Concat", x, net.op("Neg", x), axis=at + 1), (*shape[:at], 2 * shape[at], *shape[at + 1 :])
    if shape[at + 1 :] and (len(shape) > 3 or draw.random() < 0.5):
        new = (*shape[:at], shape[at] * shape[at + 1], *shape[at + 2 :])
    else:
        factor = draw.choice([each for each in range(1, shape[at] + 1) if shape[at] % each == 0])
        new = (*shape[:at], factor, shape[at] // factor, *shape[at + 1 :])
    return net.op("Reshape", x, [-1, *new]), new


def _step(net: Net, draw: random.Random, values: list[Value]) -> Value:
    x, shape = values[-1] if draw.random() < 0.75 else draw.choice(values)
    kinds = ["unary", "unary", "binary", "binary", "scale", "dense", "move", "move", "rows", "attend"]
    match draw.choice([*kinds, *["image"] * 7 * (len(shape) == 3)]):
        case "image":
            return _image_step(net, draw, x, shape)
        case "unary":
            return net.op(draw.choice(["Relu", "Relu", "Sigmoid", "Tanh", "Erf", "HardSwish", "Identity"]), x), shape
        case "binary":
            fit = [
                name
                for name, its in values
                if len(its) == len(shape) and all(a in (1, b) for a, b in zip(its, shape, strict=True))
            ]
            return net.op(draw.choice(["Add", "Add", "Mul", "Max"]), x, draw.choice(fit)), shape
        case "scale":
            return net.op(
                draw.choice(["Add", "Mul"]), x, net.weights(*(draw.choice([1, each]) for each in shape))
            ), shape
        case "dense":
            return net.dense(x, shape[-1], width := draw.choice(_SIZES)), (*shape[:-1], width)
        case "rows" if draw.random() < 0.5:
            return net.op("Softmax", x, axis=draw.randrange(len(shape)) + 1), shape
        case "rows":
            return net.op("Sub", x, net.op("ReduceMean", x, [draw.randrange(len(shape)) + 1])), shape
        case "attend" if len(shape) > 1:
            turned = net.op("Transpose", x, perm=[*range(len(shape) - 1), len(shape), len(shape) - 1])
            return net.op("Div", net.op("MatMul", x, turned), float(shape[-1])), (*shape[:-1], shape[-2])
    return _moved(net, draw, x, shape)


def random_graph(seed: int, path: Path) -> tuple[int, ...]:
    """Returns the shape of one sample of its input, `x`."""
    draw, net = random.Random(seed), Net(seed)
    shape = (draw.choice(_SIZES[:-1]), *(draw.randint(1, 9) for _ in range(draw.choice([0, 1, 2, 2, 2]))))
    values = [(net.input("x", ["N", *shape]), shape)]
    for _ in range(draw.randint(1, 14)):
        if math.prod((value := _step(net, draw, values))[1]) <= 20_000:
            values.append(value)
    net.save(path, *dict.fromkeys([values[-1][0], *(draw.choice(values)[0] for _ in range(draw.choice([0, 0, 1, 2])))]))
    return shape


def interpreted(flow: Flow, level: int, machine: Machine, grids: dict[str, Grid], x: Array) -> list[Array]:
    """Each step by the evaluator, in the memory that was planned for it."""
    steps = steps_of(flow, level, machine, grids)
    arena = plan_memory(flow, steps, [()] * len(steps))
    memory = np.full(arena.nbytes, 0xFF, np.uint8)

    def place(buffer: Buffer) -> Array:
        if (base := base_of(flow, buffer)) in flow.constants:
            return flow.constants[base].reshape(buffer.shape)
        return np.ndarray(buffer.shape, dtype_named(buffer.dtype), memory, arena.offsets[buffer])

    place(flow.inputs[0])[...] = x
    for step in steps:
        assert isinstance(step.operator, Operator)
        arrays = dict(
            zip(
                (each.buffer.name for each in step.operator.arguments),
                map(place, step.inputs + step.outputs),
                strict=True,
            )
        )
        for buffer in step.outputs:
            place(buffer).view(np.uint8)[...] = 0xFF  # which spoils any input that shares its memory
        for name, values in evaluate(step.operator, arrays).items():
            arrays[name][...] = values
    return list(map(place, flow.outputs))


def check(seed: int, folder: Path, target: str | None = None) -> None:
    """Every fourth is quantized. With no target, nothing is compiled."""
    shape, draw = random_graph(seed, path := folder / "graph.onnx"), random.Random(seed)
    x = np.random.default_rng(seed).normal(size=(draw.choice([1, 2, 5]), *shape)).astype(np.float32)
    level, is_quantized = draw.choice([0, 1, 2, 2, 2]), seed % 4 == 3
    if target is not None:
        np.save(samples := folder / "x.npy", x)
        choices = {"level": level, "batches": (draw.choice([1, 3]),), "threads": draw.choice([1, 1, 2])}
        found = compiled(path, target, **choices, calibration=samples if is_quantized else None)[0](x)
    else:
        network, grids = Network(CompileOptions(path, folder)), {}
        if is_quantized:
            probes = add_probes(flow := network.flow(len(x), 2))
            ends = map(Probe.ends, probes, interpreted(flow, 2, Cpu(), {}, x)[len(network.outputs) :])
            grids = {
                probe.site: Grid.covering(its[0], its[1], seed % 8 == 7)
                for probe, its in zip(probes, ends, strict=True)
            }
        found = interpreted(network.flow(len(x), level), level, draw.choice(_MACHINES), grids, x)
    require_agreement(path, {"x": x}, found, 0.1 if is_quantized else 1e-4)

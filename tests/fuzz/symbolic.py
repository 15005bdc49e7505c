"""Runs a model with symbolic dimensions through the graph passes and the evaluator, with no compiler."""

import math
import random
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import onnx

from farm.models.network import Network
from farm.models.options import CompileOptions
from kernelgen.compute.evaluator import Array, dtype_named, evaluate
from kernelgen.compute.operator import Operator
from kernelgen.expr.nodes import Buffer, Expr, const
from kernelgen.expr.simplify import substitute
from kernelgen.graph.dims import dim
from kernelgen.graph.size_arguments import at_sizes
from kernelgen.graph.steps import base_of, steps_of
from kernelgen.machine import Cpu
from tests.support.networks import Net, compiled, require_agreement
from tests.support.node_cases import Case


def interpreted(network: Network, inputs: Sequence[Array], level: int = 2) -> list[Array]:
    """Of one sample."""
    dimensions, flow = network.dimensions, network.flow(1, level)
    point = {free.size: const(inputs[at].shape[axis] // free.range.step) for free, at, axis in dimensions.sources()}
    steps = steps_of(flow, level, Cpu(), {})

    def value(length: Expr) -> int:
        return int(dim(substitute(length, point)))

    memory = {buffer: np.ascontiguousarray(x).view(np.uint8) for buffer, x in zip(flow.inputs, inputs, strict=True)}
    memory |= {buffer: np.ascontiguousarray(x).view(np.uint8) for buffer, x in flow.constants.items()}

    def place(buffer: Buffer, shape: Sequence[int]) -> Array:
        if (base := base_of(flow, buffer)) not in memory:
            memory[base] = np.zeros(list(map(value, base.actual_shape)), dtype_named(base.dtype)).view(np.uint8)
        return memory[base].reshape(-1).view(dtype_named(buffer.dtype)).reshape(shape)

    for step in steps:
        assert isinstance(step.operator, Operator)
        sizes = {size.name: value(its) for size, its in zip(step.operator.sizes, step.sizes, strict=True)}
        assert all(size.least <= sizes[size.name] < size.extent for size in step.operator.sizes)
        operator = at_sizes(step.operator, sizes)
        pairs = zip(operator.arguments, step.inputs + step.outputs, strict=True)
        arrays = {each.buffer.name: place(buffer, each.buffer.shape) for each, buffer in pairs}
        for name, values in evaluate(operator, arrays).items():
            arrays[name][...] = values
    shapes = (list(map(value, shape)) for shape in dimensions.shapes[len(inputs) :])
    outputs = zip(flow.outputs, shapes, network.outputs, strict=True)
    return [place(buffer, shape).view(dtype_named(port.dtype)) for buffer, shape, port in outputs]


def with_symbolic_sizes(case: Case, folder: Path) -> CompileOptions:
    """One of ONNX's node tests, in which each size over 1 of its first input's is a dimension with a range."""
    model, ranges = onnx.ModelProto(), dict[str, range]()
    model.CopyFrom(case.model)
    first = next(iter(case.inputs.values()), np.zeros(()))
    for value in (each for each in model.graph.input if each.name in case.inputs):
        for size in value.type.tensor_type.shape.dim:
            if (length := size.dim_value) > 1 and length in first.shape:
                size.dim_param = f"n{length}"
                ranges[size.dim_param] = range(1, length + 4)
    for value in model.graph.output:
        value.type.tensor_type.ClearField("shape")
    onnx.save(model, path := folder / "case.onnx")
    return CompileOptions(path, folder / "out", dims=ranges)


def _image_step(net: Net, draw: random.Random, x: str, channels: int) -> tuple[str, int]:
    shape = net.op("Shape", x)
    height, width = (net.op("Slice", shape, [axis], [axis + 1]) for axis in (2, 3))
    match draw.randrange(11):
        case 0 | 1 | 2:
            filters = draw.choice([3, 8, 16])
            return net.conv(x, channels, filters, draw.choice([1, 3]), draw.choice([1, 1, 2])), filters
        case 3:
            return net.op("Add", x, net.op("Relu", net.conv(x, channels, channels, 3, group=channels))), channels
        case 4:
            window = {"kernel_shape": [3, 3], "strides": [2, 2], "pads": [1] * 4, "ceil_mode": draw.randrange(2)}
            return net.op(draw.choice(["MaxPool", "AveragePool"]), x, **window), channels
        case 5:
            sizes = net.op("Concat", [1, channels], net.op("Add", height, [2]), net.op("Mul", width, [2]), axis=0)
            return net.op("Resize", x, "", "", sizes, mode="linear"), channels
        case 6:
            tokens = net.op("Transpose", net.op("Reshape", x, [0, channels, -1]), perm=[0, 2, 1])
            mixed = net.op("Softmax", net.dense(tokens, channels, channels), axis=draw.choice([1, 2]))
            return net.op("Reshape", net.op("Transpose", mixed, perm=[0, 2, 1]), shape), channels
        case 7:
            return net.op("Sub", x, net.op("GlobalAveragePool", x)), channels
        case 8:
            ramp = net.op("Cast", net.op("Range", 0, net.op("Squeeze", width), 1), to=1)
            return net.op("Add", x, net.op("Div", ramp, net.op("Cast", height, to=1))), channels
        case 9:
            flipped = net.op("Slice", x, [-1], [-99], [axis := draw.choice([2, 3])], [-draw.randint(1, 2)])
            return net.op("Concat", x, flipped, axis=axis), channels
    extra = [net.op("Mod", net.op("Neg", size), [3]) for size in (height, width)]
    padded = net.op("Pad", x, net.op("Concat", [0] * 6, *extra, axis=0), mode=draw.choice(["constant", "edge"]))
    return net.op("Transpose", padded, perm=[0, 1, 3, 2]), channels


def check(seed: int, folder: Path, target: str | None = None) -> None:
    """A random network on images of any size. With no target, nothing is compiled."""
    draw, net = random.Random(seed), Net(seed)
    x, channels = net.input("x", [1, 3, "height", "width"]), 3
    for _ in range(draw.randint(1, 5)):
        x, channels = _image_step(net, draw, x, channels)
    path, level = net.save(folder / "graph.onnx", x), draw.choice([0, 1, 2, 2, 2, 2])
    dims: Mapping[str, range] = {"height": range(1, 25), "width": range(1, 41)}
    model = target and compiled(path, target, dims=dims, level=level, threads=draw.choice([1, 2]))[0]
    network = None if model else Network(CompileOptions(path, folder, dims=dims, level=level))
    for sizes in [(1, 1), (24, 40), (draw.randint(1, 24), draw.randint(1, 40))][0 if model else 1 + seed % 2 :]:
        image = np.random.default_rng(math.prod(sizes)).normal(size=(1, 3, *sizes)).astype(np.float32)
        require_agreement(path, {"x": image}, interpreted(network, [image], level) if network else model(image))

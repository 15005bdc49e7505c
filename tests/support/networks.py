"""Small ONNX networks with seeded weights, and ONNX Runtime as their judge."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper

import farm
from farm.models.compiling import compile_model
from farm.models.options import CompileOptions
from farm.workers.arrays import Array


class Net:
    """Each method adds to the graph, and gives the name of a value."""

    def __init__(self, seed: int = 0, opset: int = 18) -> None:
        self.random, self._opset = np.random.default_rng(seed), opset
        self._nodes: list[onnx.NodeProto] = []
        self._inputs: list[onnx.ValueInfoProto] = []
        self._constants: list[onnx.TensorProto] = []

    def input(self, name: str, shape: Sequence[int | str], dtype: str = "float32") -> str:
        self._inputs.append(
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), shape)
        )
        return name

    def constant(self, values: Any) -> str:
        array = np.asarray(values, np.float32 if isinstance(values, float) else None)
        self._constants.append(numpy_helper.from_array(array, f"w{len(self._constants)}"))
        return self._constants[-1].name

    def weights(self, *shape: int, scale: float = 1, mean: float = 0) -> str:
        return self.constant(self.random.normal(mean, scale, shape).astype(np.float32))

    def op(self, op: str, *inputs: Any, name: str = "", more: Any = (), **attributes: Any) -> str:
        """An input that is no name becomes a constant. `more` names the outputs after the first."""
        given = [each if isinstance(each, str) else self.constant(each) for each in inputs]
        output = f"v{len(self._nodes)}"
        self._nodes.append(
            helper.make_node(op, given, [output, *more], name or f"{op}_{len(self._nodes)}", **attributes)
        )
        return output

    def results(self, count: int, op: str, *inputs: Any, **attributes: Any) -> list[str]:
        """Of an operator that has several."""
        first = self.op(op, *inputs, **attributes)
        self._nodes[-1].output.extend(f"{first}_{at}" for at in range(1, count))
        return list(self._nodes[-1].output)

    def conv(self, x: str, channels: int, filters: int, size: int, stride: int = 1, group: int = 1) -> str:
        kernel = self.weights(filters, channels // group, size, size, scale=math.sqrt(group / channels) / size)
        return self.op("Conv", x, kernel, strides=[stride] * 2, pads=[size // 2] * 4, group=group)

    def batch_norm(self, x: str, channels: int) -> str:
        given = (self.weights(channels, scale=0.1, mean=mean) for mean in (1, 0, 0, 1))
        return self.op("BatchNormalization", x, *given)

    def dense(self, x: str, inputs: int, outputs: int) -> str:
        product = self.op("MatMul", x, self.weights(inputs, outputs, scale=inputs**-0.5))
        return self.op("Add", product, self.weights(outputs, scale=0.1))

    def levels(self, shape: Any, dtype: str, span: int = 256) -> Array:
        values: Array = self.random.integers(0, span, shape) - span // 2 * (dtype == "int8")
        return values.astype(dtype)

    def few_bits(self, x: str, depth: int, width: int, block: int, bits: int, has_zeros: bool, level: int) -> str:
        count = -(-depth // block)
        given = [self.levels((width, count, block * bits // 8), "uint8"), self.weights(width, count, scale=0.01)]
        given += [self.levels((width, -(-count * bits // 8)), "uint8")] * has_zeros
        sizes: dict[str, Any] = {"K": depth, "N": width, "block_size": block, "bits": bits}
        return self.op("MatMulNBits", x, *given, accuracy_level=level, domain="com.microsoft", **sizes)

    def save(self, path: Path, *outputs: str) -> Path:
        results = [onnx.ValueInfoProto(name=name) for name in outputs]
        graph = helper.make_graph(self._nodes, "net", self._inputs, results, self._constants)
        domains = {"": self._opset} | {node.domain: 1 for node in self._nodes if node.domain}
        opsets = [helper.make_opsetid(*each) for each in domains.items()]
        onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=9), path)
        return path


def residual_network(path: Path, widths: Sequence[int] = (16, 32, 64), blocks: int = 3, size: int = 32) -> Path:
    """By default in the layout of ResNet-20."""
    net, channels = Net(), widths[0]
    x = net.op("Relu", net.batch_norm(net.conv(net.input("image", ["N", 3, size, size]), 3, channels, 3), channels))
    for width in (width for width in widths for _ in range(blocks)):
        stride = 1 + (width != channels)
        y = net.op("Relu", net.batch_norm(net.conv(x, channels, width, 3, stride), width))
        y = net.batch_norm(net.conv(y, width, width, 3), width)
        x = net.op("Relu", net.op("Add", y, net.conv(x, channels, width, 1, 2) if stride > 1 else x))
        channels = width
    return net.save(path, net.dense(net.op("Flatten", net.op("GlobalAveragePool", x)), channels, 10))


def runtime_session(path: Path, threads: int = 1, is_optimized: bool = True) -> Any:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.inter_op_num_threads, options.log_severity_level = threads, 1, 4
    if not is_optimized:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(str(path), options, ["CPUExecutionProvider"])


def require_agreement(path: Path, inputs: Mapping[str, Array], found: Any, tolerance: float = 1e-4) -> None:
    """With ONNX Runtime. `tolerance` is a share of each output's largest element."""
    expected = runtime_session(path, is_optimized=False).run(None, dict(inputs))
    for got, wanted in zip(found if isinstance(found, tuple | list) else [found], expected, strict=True):
        assert (got.shape, got.dtype) == (wanted.shape, wanted.dtype), f"{got.dtype}{got.shape}, not {wanted.shape}"
        size = max(np.abs(wanted.astype(float)).max(initial=0), 0.01)
        np.testing.assert_allclose(
            got.astype(float), wanted.astype(float), 0, tolerance * size * (got.dtype.kind == "f")
        )


def compiled(path: Path, target: str, **choices: Any) -> tuple[Any, dict[str, Any]]:
    """The loaded model and its manifest, compiled with an empty store into a folder beside the network."""
    options = CompileOptions(path, path.with_name("out"), targets=(target,), db=f"{path}.db", **choices)
    manifest, _ = compile_model(options, lambda _: None)
    return farm.load(options.folder, target="metal-check" if target == "metal" else None), manifest


def normal(*shape: int) -> Array:
    return np.random.default_rng(len(shape)).normal(size=shape).astype(np.float32)

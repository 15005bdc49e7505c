"""Works out a standard operator whose inputs are constant."""

import math
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

import kernelgen as kg
from kernelgen.compute.evaluator import evaluate
from kernelgen.compute.tracing import trace
from kernelgen.graph.dims import is_fixed
from kernelgen.graph.nodes import ModelError, Node, Type
from kernelgen.onnx.calls import Array
from kernelgen.onnx.definitions import NodeOutput
from kernelgen.onnx.shape_arithmetic import array_of
from kernelgen.onnx.weights import DTYPES

MAX_FOLDED = 1 << 24  # elements of a result, unless the inputs have as many
_VIEWS = ("Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze")
_NUMPY = {name: helper.tensor_dtype_to_np_dtype(code) for code, name in DTYPES.items()}


def empty(kind: Type) -> Array:
    return np.zeros(kind.shape, _NUMPY[kind.dtype])


def is_small(shapes: Sequence[Sequence[int]], inputs: Sequence[Array | None]) -> bool:
    return sum(map(math.prod, shapes)) <= max(MAX_FOLDED, sum(each.size for each in inputs if each is not None))


def of_shape(node: Node, shape: Sequence[int]) -> Array:
    """An array of objects, if a size is symbolic."""
    sizes = (
        [math.prod(shape)] if node.op == "Size" else shape[node.attributes.get("start", 0) : node.attributes.get("end")]
    )
    array = array_of(sizes, () if node.op == "Size" else [len(sizes)])
    return array.astype(np.int64) if is_fixed(*sizes) else array


def by_definition(
    node: Node, inputs: Sequence[Array | None], tensors: Sequence[kg.Tensor | None], result: NodeOutput
) -> Array:
    """One output, just as it would be computed if it were not folded."""
    if result.tensor is None:
        return empty(result.type)
    if (first := inputs[0]) is not None and node.op in (*_VIEWS, "Transpose"):
        moved = first.transpose(node.attributes.get("perm")) if node.op == "Transpose" else first
        return np.asarray(moved.reshape(result.type.shape), order="C")
    if node.op == "Concat":  # of any number of inputs, which formulas cannot take
        return np.concatenate([each for each in inputs if each is not None and each.size], node.attributes["axis"])
    given = {x: array for x, array in zip(tensors, inputs, strict=True) if x is not None and array is not None}
    arrays = {x.name: array.reshape(x.shape) for x, array in given.items()}
    (found,) = evaluate(trace([*given, result.tensor]), arrays).values()
    return found.reshape(result.type.shape)


def _proto(node: Node) -> onnx.NodeProto:
    proto = helper.make_node(node.op, node.inputs, node.outputs)
    known: Mapping[str, Any] = onnx.defs.get_schema(node.op, node.opset).attributes
    for key, value in node.attributes.items():
        given = numpy_helper.from_array(value) if isinstance(value, np.ndarray) else value
        proto.attribute.append(helper.make_attribute(key, given, attr_type=int(known[key].type)))
    return proto


def _predicted_shapes(node: Node, inputs: Mapping[str, Array]) -> list[list[int]]:
    """As far as ONNX can tell. A size that it cannot is 0."""
    types = {
        name: helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(array.dtype), array.shape)
        for name, array in inputs.items()
    }
    small = {name: numpy_helper.from_array(array, name) for name, array in inputs.items() if array.size <= 64}
    schema = onnx.defs.get_schema(node.op, node.opset)
    found = onnx.shape_inference.infer_node_outputs(schema, _proto(node), types, small)
    return [[each.dim_value for each in kind.tensor_type.shape.dim] for kind in found.values()]


def by_reference(node: Node, constants: Mapping[str, Array]) -> list[Array]:
    """For what has no definition here."""
    from onnx.reference import ReferenceEvaluator

    inputs = {name: constants[name] for name in node.inputs if name}
    try:
        if not is_small(_predicted_shapes(node, inputs), list(inputs.values())):
            raise ModelError(f"its result would have more than {MAX_FOLDED} elements")
        outputs = [helper.make_empty_tensor_value_info(name) for name in node.outputs if name]
        graph = helper.make_graph(
            [_proto(node)], "folded", list(map(helper.make_empty_tensor_value_info, inputs)), outputs
        )
        with warnings.catch_warnings(action="ignore"):
            found = ReferenceEvaluator(graph, opsets={"": node.opset}).run(None, inputs)
        if not all(isinstance(each, np.ndarray | np.generic) for each in found):
            raise ModelError("its result is not a tensor")
    except Exception as error:  # that implementation has no errors of its own
        raise ModelError(f"{node} is supported only where it can be folded, which failed: {error}") from error
    return [np.asarray(each, order="C") for each in found]

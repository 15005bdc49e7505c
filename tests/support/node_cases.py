"""ONNX's own node tests, for the operators and dtypes that docs/onnx.md lists.

A case is taken if it is one node of a listed operator, all its tensors have listed dtypes, and its attributes are
within the listed limits. Inputs that must be constant become initializers.
"""

import functools
import warnings
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import helper, numpy_helper
from onnx.backend.test.case.test_case import TestCase

from kernelgen.compute.evaluator import Array, evaluate
from kernelgen.compute.tracing import trace
from kernelgen.onnx.definitions import RULES, placeholders
from kernelgen.onnx.parsing import OPSETS
from kernelgen.onnx.reading import Model
from kernelgen.onnx.weights import DTYPES, text
from tests.support.networks import compiled

OF_RUNTIME = frozenset(op for op, rule in RULES.items() if rule.attributes is not None)  # ONNX has no tests of these
OPERATORS = frozenset({*RULES, "Constant", "Shape", "Size"}) - OF_RUNTIME


class Case(NamedTuple):
    name: str
    op: str
    model: onnx.ModelProto
    inputs: Mapping[str, Array]  # in the model's order, without those that became initializers
    outputs: Sequence[Array]
    rtol: float
    atol: float

    def check(self, found: Sequence[Array]) -> None:
        for got, wanted in zip(found, self.outputs, strict=True):
            assert (got.shape, got.dtype) == (wanted.shape, wanted.dtype), f"{self.name}: {got.dtype}{got.shape}"
            if wanted.dtype.kind in "biu":
                np.testing.assert_array_equal(got, wanted, self.name)
                continue
            # ONNX's own runner allows bfloat16 as much.
            rtol = max(self.rtol, 2**-6) if wanted.dtype.name == "bfloat16" else self.rtol
            np.testing.assert_allclose(got.astype(float), wanted.astype(float), rtol, self.atol, err_msg=self.name)


def _array(value: Any) -> Array:
    return numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else np.asarray(value)


def _is_listed(test: TestCase) -> bool:
    assert test.model and test.data_sets
    graph = test.model.graph
    if len(graph.node) != 1 or (node := graph.node[0]).op_type not in OPERATORS:
        return False
    if any(value.type.tensor_type.elem_type not in DTYPES for value in (*graph.input, *graph.output)):
        return False
    # A test has the opset that last changed its operator, so one below 7 may still hold for 7.
    (opset,) = (each.version for each in test.model.opset_import if each.domain == node.domain)
    if not node.domain and opset < OPSETS[0] and onnx.defs.get_schema(node.op_type, OPSETS[0]).since_version > opset:
        return False
    if node.op_type == "Dropout" and len(node.input) > 2 and _array(test.data_sets[0][0][2]):
        return False  # training
    if (rule := RULES.get(node.op_type)) is None:
        return True
    limited = {each.name: helper.get_attribute_value(each) for each in node.attribute if each.name in rule.choices}
    return len(node.output) <= (rule.outputs or len(node.output)) and all(
        (text(value) if isinstance(value, bytes) else value) in rule.choices[name] for name, value in limited.items()
    )


def _case(test: TestCase) -> Case:
    assert test.model and test.data_sets
    model, ((given, expected),) = onnx.ModelProto(), test.data_sets
    model.CopyFrom(test.model)
    for opset in (each for each in model.opset_import if not each.domain):
        opset.version = max(opset.version, OPSETS[0])
    node = model.graph.node[0]
    inputs = {value.name: _array(array) for value, array in zip(model.graph.input, given, strict=True)}
    for position in RULES[node.op_type].constant if node.op_type in RULES else ():
        if position < len(node.input) and (name := node.input[position]) in inputs:
            model.graph.initializer.append(numpy_helper.from_array(inputs.pop(name), name))
    return Case(test.name, node.op_type, model, inputs, list(map(_array, expected)), test.rtol, test.atol)


@functools.cache
def _collected() -> Sequence[TestCase]:
    from onnx.backend.test.case.node import collect_testcases

    with warnings.catch_warnings(action="ignore"):
        return collect_testcases(None)


def cases() -> Iterator[Case]:
    return map(_case, filter(_is_listed, _collected()))


def one_node(
    folder: Path,
    op: str,
    inputs: Sequence[Any],
    opset: int,
    outputs: int | list[int],
    domain: str,
    attributes: Mapping[str, Any],
) -> tuple[Path, dict[str, Array]]:
    """A tuple is the shape of random data, a list holds an array of data, and an array is a constant.

    `outputs` is their number, or the positions of those that are not omitted.
    """
    generator, feed, constants = np.random.default_rng(0), {}, []
    names = ["" if each is None else f"x{at}" for at, each in enumerate(inputs)]
    for name, each in zip(names, inputs, strict=True):
        if isinstance(each, np.ndarray):
            constants.append(numpy_helper.from_array(each, name))
        elif name:
            feed[name] = each[0] if isinstance(each, list) else generator.uniform(0.1, 2, each).astype(np.float32)
    declared = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
        for name, x in feed.items()
    ]
    wanted = range(outputs) if isinstance(outputs, int) else outputs
    node = helper.make_node(op, names, [f"y{at}" * (at in wanted) for at in range(wanted[-1] + 1)], domain=domain)
    node.attribute.extend(helper.make_attribute(*each) for each in attributes.items())
    results = [helper.make_empty_tensor_value_info(name) for name in node.output if name]
    opsets = [helper.make_opsetid(*each) for each in ({domain: 1} | {"": opset}).items()]
    graph = helper.make_graph([node], op, declared, results, constants)
    model = helper.make_model(graph, opset_imports=opsets, ir_version=10)
    (path := folder / "model.onnx").write_bytes(model.SerializeToString())
    return path, feed


def run_nodes(model: Model, inputs: Mapping[str, Array]) -> list[Array]:
    """The model's outputs, worked out one node at a time. Symbolic dimensions take their sizes from the inputs."""
    sizes = (pair for name, (shape, _) in model.inputs.items() for pair in zip(shape, inputs[name].shape, strict=True))
    graph = model.graph({symbol: size for symbol, size in sizes if isinstance(symbol, str)})
    values = {**graph.constants, **inputs}
    for node in graph.nodes:
        xs = placeholders(node, graph.types)
        ys = model.define(node, graph, xs)
        given = {x.name: values[name].reshape(x.shape) for name, x in zip(node.inputs, xs, strict=True) if x}
        found = evaluate(trace([*filter(None, xs), *filter(None, ys)]), given)
        for name, y in zip(node.outputs, ys, strict=True):
            if name:
                shape, dtype = graph.types[name]
                values[name] = found[y.name].reshape(shape) if y else np.zeros(shape, dtype)
    return [values[name] for name in graph.outputs]


def run_case(case: Case, folder: Path, target: str | None = None, level: int = 2) -> None:
    """Through `farm compile`, or with no target through the evaluator."""
    (path := folder / "case.onnx").write_bytes(case.model.SerializeToString())
    if target is None:
        case.check(run_nodes(Model(path), case.inputs))
        return
    found = compiled(path, target, level=level)[0](*case.inputs.values())
    case.check(found if isinstance(found, tuple) else [found])

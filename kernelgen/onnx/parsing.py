"""From ONNX's nodes to ours. Constant nodes become constants, and the model's own functions are inlined."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import AttributeProto, FunctionProto, GraphProto, ModelProto, NodeProto, helper

from kernelgen.graph.nodes import ModelError, Node
from kernelgen.onnx.calls import Array
from kernelgen.onnx.definitions import Custom, custom_for, rule_for
from kernelgen.onnx.weights import array_of, text

MAX_NODES, MAX_NESTING = 100_000, 32
OPSETS = range(7, onnx.defs.onnx_opset_version() + 1)
_NARROW_INTEGERS = ("int2", "uint2", "int4", "uint4")
_LITERALS = {"value_float": "float32", "value_floats": "float32", "value_int": "int64", "value_ints": "int64"}


class Branch(NamedTuple):
    """A graph that is an attribute. What it reads from outside is added to its node's inputs."""

    nodes: Sequence[Node]
    outputs: Sequence[str]


@dataclass(frozen=True)
class _Scope:
    opsets: Mapping[str, int]
    names: Mapping[str, str] = field(default_factory=dict)  # in the model, of the tensors of a function or a branch
    attributes: Mapping[str, AttributeProto] = field(default_factory=dict)  # of the call of a function
    prefix: str = ""
    depth: int = 0

    def renamed(self, names: Iterable[str]) -> tuple[str, ...]:
        return tuple(self.names.get(name, name) for name in map(text, names))


def _domain(name: str) -> str:
    return "" if name == "ai.onnx" else text(name)


def _opsets(owner: ModelProto | FunctionProto) -> dict[str, int]:
    found = {_domain(each.domain): each.version for each in owner.opset_import}
    if found.get("", OPSETS[0]) not in OPSETS:
        remedy = "convert it with onnx.version_converter" if found[""] < OPSETS[0] else "upgrade the package onnx"
        raise ModelError(f"it has the opset {found['']}, and {OPSETS[0]} to {OPSETS[-1]} are supported; {remedy}")
    return found


def _unused(name: str, taken: dict[str, int]) -> str:
    """`taken` counts the requests for each name."""
    candidate = name
    while candidate in taken:
        taken[name] += 1
        candidate = f"{name}_{taken[name]}"
    taken[candidate] = 1
    return candidate


def _produced(nodes: Iterable[NodeProto]) -> list[str]:
    return [text(name) for node in nodes for name in node.output if name]


class Parser:
    """Converts ONNX's protobuf nodes. After construction, `nodes` (not sorted yet) and `constants` hold the model."""

    def __init__(self, model: ModelProto, path: Path, custom: Custom) -> None:
        self._path, self._custom, self._count, graph = path, custom, 0, model.graph
        self._functions = {(_domain(f.domain), text(f.name), f.overload): f for f in model.functions}
        read = [name for node in graph.node for name in node.input]
        declared = [each.name for each in (*graph.input, *graph.initializer)]
        self._tensor_names = dict.fromkeys(map(text, [*read, *declared, *_produced(graph.node)]), 1)
        self._node_names: dict[str, int] = {}
        self.constants: dict[str, Array] = {}
        self.nodes = list(map(self._with_bytes, self._graph(graph, _Scope(_opsets(model)))))

    def _with_bytes(self, node: Node) -> Node:
        """Formulas have no integers of fewer than 8 bits, so such weights are widened to be dequantized."""
        if node.op not in ("DequantizeLinear", "GatherBlockQuantized") or custom_for(node, self._custom):
            return node
        inputs = list(node.inputs)
        for position, name in enumerate(inputs):
            if name in self.constants and self.constants[name].dtype.name in _NARROW_INTEGERS:
                inputs[position] = _unused(f"{name} as int8", self._tensor_names)
                self.constants[inputs[position]] = self.constants[name].astype(np.int8)
        return replace(node, inputs=tuple(inputs))

    def _graph(self, graph: GraphProto, scope: _Scope) -> list[Node]:
        if graph.sparse_initializer:
            raise ModelError(f"the initializer {graph.sparse_initializer[0].values.name!r} is sparse; store it dense")
        for tensor in graph.initializer:
            (name,) = scope.renamed([tensor.name])
            self._add_constant(name, array_of(tensor, self._path, name))
        return [node for proto in graph.node for node in self._nodes(proto, scope)]

    def _add_constant(self, name: str, array: Array) -> None:
        if name in self.constants:
            raise ModelError(f"the tensor {name!r} is produced twice, as a constant")
        self.constants[name] = array

    def _nodes(self, proto: NodeProto, scope: _Scope) -> list[Node]:
        self._count += 1
        if self._count > MAX_NODES or scope.depth > MAX_NESTING:
            raise ModelError(f"the limits are {MAX_NODES} nodes, and {MAX_NESTING} functions within one another")
        op, domain, attributes = text(proto.op_type), _domain(proto.domain), dict[str, Any]()
        name = _unused(scope.prefix + (text(proto.name) or f"{op}_{self._count - 1}"), self._node_names)
        inputs, outputs = scope.renamed(proto.input), scope.renamed(proto.output)
        node = Node(name, op, inputs, outputs, attributes, domain, scope.opsets.get(domain, 0))
        given = {
            text(each.name): scope.attributes[each.ref_attr_name] if each.ref_attr_name else each
            for each in proto.attribute
            if not each.ref_attr_name or each.ref_attr_name in scope.attributes
        }
        is_custom = custom_for(node, self._custom) is not None
        if not is_custom and (function := self._functions.get((domain, op, proto.overload))):
            return self._inlined(node, function, given, scope)
        if not is_custom and (not domain or rule_for(node)):
            _check_signature(node, given)
        attributes.update({key: self._value(each, node, scope) for key, each in given.items()})
        if not is_custom and (domain, op) == ("", "Constant"):
            self._add_constant(outputs[0], _literal(node))
            return []
        free = [name for each in attributes.values() if isinstance(each, Branch) for name in self._free(each)]
        return [Node(name, op, (*inputs, *free), outputs, attributes, domain, node.opset)]

    def _free(self, branch: Branch) -> list[str]:
        own = {name for node in branch.nodes for name in node.outputs}
        read = [*(name for node in branch.nodes for name in node.inputs), *branch.outputs]
        return [name for name in dict.fromkeys(read) if name and name not in own]

    def _local(self, names: Iterable[str], node: Node) -> dict[str, str]:
        return {name: _unused(f"{node.name}/{name}", self._tensor_names) for name in names}

    def _inlined(
        self, call: Node, function: FunctionProto, given: Mapping[str, AttributeProto], scope: _Scope
    ) -> list[Node]:
        if len(call.inputs) > len(function.input) or len(call.outputs) > len(function.output):
            raise ModelError(f"{call} has more inputs or outputs than its function")
        passed = dict.fromkeys(map(text, function.input), "") | dict(zip(function.input, call.inputs, strict=False))
        returned = [(text(own), name) for own, name in zip(function.output, call.outputs, strict=False) if name]
        names = self._local(_produced(function.node), call) | dict(returned) | passed
        attributes = {each.name: each for each in function.attribute_proto} | dict(given)
        inner = _Scope({**scope.opsets, **_opsets(function)}, names, attributes, f"{call.name}/", scope.depth + 1)
        copies = [
            Node(_unused(call.name, self._node_names), "Identity", (names.get(own, own),), (name,), {})
            for own, name in returned
            if names.get(own) != name
        ]
        return [*(node for proto in function.node for node in self._nodes(proto, inner)), *copies]

    def _branch(self, graph: GraphProto, node: Node, scope: _Scope) -> Branch:
        own = [*(text(each.name) for each in graph.initializer), *_produced(graph.node)]
        # The body of a loop has inputs. It is never run, so they need no names.
        names = {**scope.names, **{text(each.name): "" for each in graph.input}, **self._local(own, node)}
        inner = _Scope(scope.opsets, names, scope.attributes, f"{node.name}/", scope.depth + 1)
        return Branch(self._graph(graph, inner), inner.renamed(each.name for each in graph.output))

    def _value(self, attribute: AttributeProto, node: Node, scope: _Scope) -> Any:
        def plain(value: Any) -> Any:
            if isinstance(value, onnx.TensorProto):
                return array_of(value, self._path, node.outputs[0] if node.outputs else node.name)
            if isinstance(value, GraphProto):
                return self._branch(value, node, scope)
            if not isinstance(value, bytes | int | float):
                raise ModelError(f"{node}: its attribute {attribute.name!r} is of a kind that is not supported")
            return text(value) if isinstance(value, bytes) else value

        value = helper.get_attribute_value(attribute)
        return list(map(plain, value)) if isinstance(value, list) else plain(value)


def _check_signature(node: Node, attributes: Mapping[str, AttributeProto]) -> None:
    """So that a definition need not doubt the number of its inputs or the types of its attributes."""
    if not node.opset:
        raise ModelError(f"{node} is of a domain for which the model names no opset")
    if not onnx.defs.has(node.op, node.domain):
        return
    # Some tools use an operator before the opset that brought it.
    opset = (
        node.opset if 0 < node.opset < OPSETS[-1] and onnx.defs.has(node.op, node.opset, node.domain) else OPSETS[-1]
    )
    schema = onnx.defs.get_schema(node.op, opset, node.domain)
    for kind, names, least, most in (
        ("inputs", node.inputs, schema.min_input, schema.max_input),
        ("outputs", node.outputs, schema.min_output, schema.max_output),
    ):
        if not least <= len(names) <= most:
            raise ModelError(f"{node} cannot have {len(names)} {kind} in opset {node.opset}")
    for name, formal in zip(node.inputs, schema.inputs, strict=False):
        if not name and formal.option != onnx.defs.OpSchema.FormalParameterOption.Optional:
            raise ModelError(f"{node} lacks its input `{formal.name}`")
    known: Mapping[str, Any] = schema.attributes
    if missing := [key for key, each in known.items() if each.required and key not in attributes]:
        raise ModelError(f"{node} lacks the attribute {missing[0]!r}")
    for key, attribute in attributes.items():
        if key not in known:
            raise ModelError(f"{node} cannot have the attribute {key!r} in opset {node.opset}")
        if attribute.type != int(known[key].type):
            raise ModelError(f"{node}: its attribute {key!r} must be {known[key].type.name.lower()}")


def _literal(node: Node) -> Array:
    if len(node.attributes) != 1:
        raise ModelError(f"{node} must have one value, not {len(node.attributes)}")
    ((key, value),) = node.attributes.items()
    return np.asarray(value, None if key == "value" else _LITERALS.get(key, "object"))

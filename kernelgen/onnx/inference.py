"""Gives every tensor its type, and its value where that is constant, once the inputs' shapes are fixed."""

from collections.abc import Hashable, Mapping, Sequence, Set
from typing import Any

import numpy as np

from kernelgen.compute.tracing import MAX_TENSORS
from kernelgen.errors import DefinitionError
from kernelgen.graph.nodes import Graph, ModelError, Node, Type
from kernelgen.onnx import folding
from kernelgen.onnx.calls import Array
from kernelgen.onnx.definitions import (
    Custom,
    Definition,
    custom_for,
    custom_results,
    placeholders,
    rule_for,
    standard_results,
)
from kernelgen.onnx.ordering import in_order, needed
from kernelgen.onnx.support import OF_SHAPES, has_reference, lacks, refusal, values_read

Outcomes = Sequence[Type | Array]  # of the outputs that are not omitted
Memo = dict[Hashable, tuple[Outcomes, object]]


def _key(value: Any) -> Hashable:
    if isinstance(value, np.ndarray):
        return (value.dtype.name, value.shape, value.tobytes()) if value.size <= 64 else id(value)
    return repr(value)


def _type_of(array: Array) -> Type:
    return Type(array.shape, array.dtype.name)


class Inference:
    """Shape inference and constant folding for one graph. A model's graphs share folded weights through `memo`."""

    def __init__(
        self, inputs: Mapping[str, Type], constants: Mapping[str, Array], custom: Custom, scalars: Set[str], memo: Memo
    ) -> None:
        self._inputs, self._custom, self._memo = tuple(inputs), custom, memo
        self._scalars = scalars  # declared to have rank 0, which the definition of a custom operator cannot say
        self._types = {**inputs, **{name: _type_of(array) for name, array in constants.items()}}
        self._constants = dict(constants)
        self._nodes: list[Node] = []
        self._seen: list[Node] = []

    def graph(self, nodes: Sequence[Node], outputs: Sequence[str]) -> Graph:
        for node in nodes:
            self._add(node)
        kept = needed(self._nodes, outputs)
        used = [*self._inputs, *(name for node in kept for name in (*node.inputs, *node.outputs) if name), *outputs]
        constants = {name: self._constants[name] for name in used if name in self._constants}
        types = {name: self._types[name] for name in used}
        indexed = {node.outputs[0]: sizes for node in kept if (sizes := self._indexed(node))}
        return Graph(self._inputs, tuple(outputs), tuple(kept), types, constants, indexed)

    def unfolded(self, nodes: Sequence[Node], outputs: Sequence[str]) -> Graph:
        """With the nodes that are folded too, and each `If` before the nodes of the branch that it takes."""
        self.graph(nodes, outputs)
        return Graph(self._inputs, tuple(outputs), tuple(self._seen), self._types, self._constants)

    def _indexed(self, node: Node) -> tuple[int, ...]:
        """Constant indices are checked when the node is defined."""
        rule = None if custom_for(node, self._custom) else rule_for(node)
        if rule is None or rule.indexed is None or node.inputs[1] in self._constants:
            return ()
        return rule.indexed(node, *(self._types[name].shape for name in node.inputs[:2]))

    def _add(self, node: Node) -> None:
        self._seen.append(node)
        if definition := custom_for(node, self._custom):
            outcomes = self._of_custom(node, definition)
        elif (node.domain, node.op) == ("", "If") and node.inputs[0] in self._constants:
            self._add_branch(node)
            return
        elif not node.domain and node.op in OF_SHAPES:
            outcomes = [folding.of_shape(node, self._types[node.inputs[0]].shape)]
        else:
            outcomes = self._remembered(node)
        for name, outcome in zip(filter(None, node.outputs), outcomes, strict=True):
            self._types[name] = outcome if isinstance(outcome, Type) else _type_of(outcome)
            if not isinstance(outcome, Type):
                outcome.flags.writeable = False
                self._constants[name] = outcome
        if any(isinstance(outcome, Type) for outcome in outcomes):
            self._nodes.append(node)

    def _add_branch(self, node: Node) -> None:
        condition = self._constants[node.inputs[0]]
        branch = node.attributes["then_branch" if condition.any() else "else_branch"]
        if condition.size != 1 or len(branch.outputs) != len(node.outputs):
            raise ModelError(f"{node} needs one condition, and as many outputs as its branches have")
        for inner in needed(in_order(branch.nodes, self._types, branch.outputs), branch.outputs):
            self._add(inner)
        for position, (own, name) in enumerate(zip(branch.outputs, node.outputs, strict=True)):
            self._add(Node(f"{node.name}/output {position}", "Identity", (own,), (name,), {}, opset=node.opset))

    def _of_custom(self, node: Node, definition: Definition) -> Outcomes:
        try:
            tensors = placeholders(node, self._types)
        except DefinitionError as error:
            raise ModelError(f"{node}: {error}") from error
        results = zip(node.outputs, custom_results(node, definition, tensors), strict=True)
        return [
            each.type._replace(shape=()) if name in self._scalars and each.type.shape == (1,) else each.type
            for name, each in results
            if each
        ]

    def _remembered(self, node: Node) -> Outcomes:
        inputs = [self._constants.get(name, self._types.get(name)) for name in node.inputs]
        attributes = tuple((name, _key(value)) for name, value in node.attributes.items())
        key = (node.domain, node.op, node.opset, attributes, tuple(map(bool, node.outputs)), *map(_key, inputs))
        if key not in self._memo:
            # The inputs are kept so that no other array gets the id of one.
            self._memo[key] = self._of_standard(node), inputs
        return self._memo[key][0]

    def _of_standard(self, node: Node) -> Outcomes:
        is_constant = all(name in self._constants for name in values_read(node))
        if problems := list(lacks(node, self._constants, self._constants)):
            if is_constant and has_reference(node) and all(name in self._constants for name in node.inputs if name):
                return folding.by_reference(node, self._constants)
            raise refusal({problem: [node.name] for problem in problems})
        tensors, inputs = placeholders(node, self._types), [self._constants.get(name) for name in node.inputs]
        results = list(filter(None, standard_results(node, self._types, self._constants, tensors)))
        is_kept = (rule := rule_for(node)) and rule.keeps_weights and len(results[0].type.shape) > 1
        if is_constant and not is_kept and folding.is_small([each.type.shape for each in results], inputs):
            return [folding.by_definition(node, inputs, tensors, each) for each in results]
        if not any(each.tensor for each in results):
            return [folding.empty(each.type) for each in results]
        if len(node.inputs) + len(results) > MAX_TENSORS:
            raise ModelError(f"{node} has more than {MAX_TENSORS} inputs and outputs")
        return [each.type for each in results]

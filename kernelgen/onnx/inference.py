"""Gives every tensor its type, and its value where that is constant or follows from symbolic dimensions."""

import math
from collections.abc import Hashable, Mapping, Sequence, Set
from typing import Any

import numpy as np

from kernelgen.compute.tracing import MAX_TENSORS
from kernelgen.errors import DefinitionError
from kernelgen.expr.dtypes import FLOATS
from kernelgen.graph.dims import is_fixed
from kernelgen.graph.nodes import Graph, ModelError, Node, Type
from kernelgen.onnx import folding, shape_arithmetic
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
    if isinstance(value, Type):
        return value
    if isinstance(value, np.ndarray) and value.dtype == object:
        return value.shape, tuple(value.flat)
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
        self._symbolic: dict[str, Array] = {}
        self._ratios: dict[str, Array] = {}  # the like for floats. Unless they are whole, their nodes run as well
        self._symbolic_memo = Memo()  # apart, since defining such a node also records what it requires of the sizes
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
        symbolic = {name: self._symbolic[name] for name in used if name in self._symbolic}
        return Graph(self._inputs, tuple(outputs), tuple(kept), types, constants, indexed, symbolic)

    def unfolded(self, nodes: Sequence[Node], outputs: Sequence[str]) -> Graph:
        """With the nodes that are folded too, and each `If` before the nodes of the branch that it takes."""
        self.graph(nodes, outputs)
        return Graph(self._inputs, tuple(outputs), tuple(self._seen), self._types, self._constants)

    def _indexed(self, node: Node) -> dict[str, tuple[int, ...]]:
        """Constant indices are checked when the node is defined."""
        rule = None if custom_for(node, self._custom) else rule_for(node)
        shapes = [self._types[name].shape if name else () for name in node.inputs]
        return {
            name: sizes
            for at, name in enumerate(node.inputs)
            if rule and at in rule.indexed and name and name not in self._constants
            if (sizes := rule.indexed[at](node, *shapes))
        }

    def _add(self, node: Node) -> None:
        self._seen.append(node)
        if definition := custom_for(node, self._custom):
            outcomes = self._of_custom(node, definition)
        elif (node.domain, node.op) == ("", "If") and node.inputs[0] in self._constants:
            self._add_branch(node)
            return
        elif (node.domain, node.op) == ("", "If") and node.inputs[0] in self._symbolic:
            raise ModelError(f"{node} takes its branch by {self._symbolic[node.inputs[0]].item()}; narrow --dim to one")
        elif not node.domain and node.op in OF_SHAPES:
            outcomes = [sizes := folding.of_shape(node, self._types[node.inputs[0]].shape)]
            if sizes.dtype == object:
                self._types[node.outputs[0]], self._symbolic[node.outputs[0]] = Type(sizes.shape, "int64"), sizes
                return
        else:
            outcomes = self._remembered(node)
            if self._add_sizes(node, outcomes):
                return
        for name, outcome in zip(filter(None, node.outputs), outcomes, strict=True):
            self._types[name] = outcome if isinstance(outcome, Type) else _type_of(outcome)
            if not isinstance(outcome, Type):
                outcome.flags.writeable = False
                self._constants[name] = outcome
        if any(isinstance(outcome, Type) for outcome in outcomes):
            self._nodes.append(node)

    def _add_sizes(self, node: Node, outcomes: Outcomes) -> bool:
        """Whether the node only computes with symbolic sizes, and so need not run."""
        names, read = [name for name in node.outputs if name], values_read(node)
        inputs = [self._ratios.get(name, self._symbolic.get(name, self._constants.get(name))) for name in read]
        known, kinds = [each for each in inputs if each is not None], [its for its in outcomes if isinstance(its, Type)]
        is_known = len(known) == len(inputs) and any(each.dtype == object for each in known) and not node.domain
        shapes = (
            [*(its.shape for its in kinds), *(its.shape for its in known)]
            if is_known and len(kinds) == len(names)
            else []
        )
        if not shapes or not all(is_fixed(*its) and math.prod(its) <= shape_arithmetic.MAX_ELEMENTS for its in shapes):
            return False
        if node.op in shape_arithmetic.MOVES:
            results = self._moved(node, known)
        else:
            results = [shape_arithmetic.computed(node, known, self._types[read[-1]].dtype, *kinds[0])]
        found = [each for each in results if each is not None]
        if len(found) < len(names):
            return False
        for name, kind, sizes in zip(names, kinds, found, strict=True):
            self._types[name] = kind
            if (numbers := shape_arithmetic.numbers_of(sizes)) is not None:
                self._constants[name] = np.array(numbers, kind.dtype).reshape(kind.shape)
                continue
            if kind.dtype in FLOATS:
                self._ratios[name] = sizes
            if (whole := shape_arithmetic.whole(sizes)) is not None:
                self._symbolic[name] = whole
        return all(name in self._constants or name in self._symbolic for name in names)

    def _moved(self, node: Node, inputs: Sequence[Array]) -> list[Array | None]:
        """The operator is folded on the elements' numbers in place of the elements."""
        count, elements = len(inputs) if node.op == "Concat" else 1, list[Any]()
        given = dict(zip(values_read(node), inputs, strict=True))
        for name, array in list(zip(values_read(node), inputs, strict=True))[:count]:
            given[name] = len(elements) + np.arange(array.size).reshape(array.shape)
            elements += shape_arithmetic.elements_of(array)
        if any(each.dtype == object for each in given.values()) or any(each is None for each in elements):
            return []
        outputs = [name for name in node.outputs if name]
        moved = Inference({}, given, {}, set(), self._memo).graph([node], outputs).constants
        return [
            shape_arithmetic.array_of([elements[at] for at in moved[name].flat], moved[name].shape) for name in outputs
        ]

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
        kinds = [self._types.get(name) for name in node.inputs]
        inputs = [self._symbolic.get(name, self._constants.get(name, self._types.get(name))) for name in node.inputs]
        sized = [its for name, its in zip(node.inputs, kinds, strict=True) if name in self._symbolic]
        memo = self._symbolic_memo if sized or not all(is_fixed(*its.shape) for its in kinds if its) else self._memo
        attributes = tuple((name, _key(value)) for name, value in node.attributes.items())
        key = (node.domain, node.op, node.opset, attributes, tuple(map(bool, node.outputs)), *map(_key, inputs))
        if (key := (*key, *sized)) not in memo:
            # The inputs are kept so that no other array gets the id of one.
            memo[key] = self._of_standard(node), inputs
        return memo[key][0]

    def _of_standard(self, node: Node) -> Outcomes:
        is_constant = all(name in self._constants for name in values_read(node))
        known = [name for name in node.inputs if name in self._constants or name in self._symbolic]
        if problems := list(lacks(node, self._constants, known)):
            if is_constant and has_reference(node) and all(name in self._constants for name in node.inputs if name):
                return folding.by_reference(node, self._constants)
            raise refusal({problem: [node.name] for problem in problems})
        tensors, inputs = placeholders(node, self._types), [self._constants.get(name) for name in node.inputs]
        results = list(filter(None, standard_results(node, self._types, self._constants, tensors, self._symbolic)))
        is_kept = (rule := rule_for(node)) and rule.keeps_weights and len(results[0].type.shape) > 1
        if is_constant and not is_kept and folding.is_small([each.type.shape for each in results], inputs):
            return [folding.by_definition(node, inputs, tensors, each) for each in results]
        if not any(each.tensor or not is_fixed(*each.type.shape) for each in results):
            return [folding.empty(each.type) for each in results]
        if len(node.inputs) + len(results) > MAX_TENSORS:
            raise ModelError(f"{node} has more than {MAX_TENSORS} inputs and outputs")
        return [each.type for each in results]

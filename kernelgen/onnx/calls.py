"""What the definition of a standard operator is given, and what is stated beside it."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import numpy.typing as npt

from kernelgen.graph.dims import Dim
from kernelgen.graph.nodes import ModelError, Node
from kernelgen.onnx.operands import Operand, Shape

Array = npt.NDArray[Any]
RUNTIME = "com.microsoft"  # the domain of ONNX Runtime's own operators


@dataclass(frozen=True)
class NodeCall:
    """An ONNX node with its inputs, as an operator's definition receives it."""

    node: Node
    operands: Sequence[Operand | None]
    constants: Mapping[str, Array]
    symbolic: Mapping[str, Array] = field(default_factory=dict)  # as in a graph

    def __getitem__(self, position: int) -> Operand:
        if (operand := self.optional(position)) is None:
            raise ModelError(f"its input {position} is missing")
        return operand

    def optional(self, position: int) -> Operand | None:
        return self.operands[position] if position < len(self.operands) else None

    def every(self) -> list[Operand]:
        return [self[position] for position in range(len(self.operands))]

    def attribute(self, name: str, default: Any = None) -> Any:
        return self.node.attributes.get(name, default)

    def needed(self, name: str) -> Any:
        if name not in self.node.attributes:
            raise ModelError(f"it lacks the attribute {name!r}")
        return self.node.attributes[name]

    def as_call_of(self, op: str, operands: Sequence[Operand | None], opset: int = 0, **more: Any) -> "NodeCall":
        """Of a standard operator that is a part of this one. It gets this node's attributes."""
        attributes, names = {**self.node.attributes, **more}, ("",) * len(operands)
        node = replace(self.node, op=op, inputs=names, outputs=("y",), attributes=attributes, domain="", opset=opset)
        return replace(self, node=node, operands=operands)

    def is_before(self, opset: int) -> bool:
        return 0 < self.node.opset < opset

    def wants(self, position: int) -> bool:
        """Whether the node has this output."""
        return any(self.node.outputs[position : position + 1])

    def constant(self, position: int) -> Array | None:
        return None if self.optional(position) is None else self.constants.get(self.node.inputs[position])

    def _known(self, position: int) -> Array | None:
        return self.symbolic.get(self.node.inputs[position], self.constant(position))

    def numbers(self, position: int, attribute: str = "") -> list[Any] | None:
        """An input that must be constant, or the attribute that older opsets have in its place. Some may be `Dim`s."""
        if self.optional(position) is None:
            return list(self.node.attributes[attribute]) if attribute in self.node.attributes else None
        if (array := self._known(position)) is None:
            raise ModelError(f"its input {self.node.inputs[position]!r} must be a constant")
        return list(array.ravel().tolist())

    def integers(self, position: int, attribute: str = "") -> list[int] | None:
        found = self.numbers(position, attribute)
        if found and type(found[0]) not in (int, Dim):
            raise ModelError(f"its input {position} must be integers, not {self[position].dtype}")
        return found

    def required(self, position: int, attribute: str = "") -> list[int]:
        if (found := self.integers(position, attribute)) is None:
            raise ModelError(f"its input {position} is missing")
        return found

    def scalar(self, position: int, default: Any = None) -> Any:
        """An input of one element: a number if it is constant, a `Dim` if it is a size, and else an expression."""
        if (operand := self.optional(position)) is None:
            return default
        if operand.size != 1:
            raise ModelError(f"its input {position} must be one number, not of the shape {list(operand.shape)}")
        array = self._known(position)
        return operand[(0,) * operand.rank] if array is None else np.asarray(array).item()


@dataclass(frozen=True)
class Rule:
    """A standard operator's definition and limits. The limits can be checked before any shape is known."""

    define: Callable[[NodeCall], Operand | Sequence[Operand | None]]
    constant: Collection[int] = ()  # the inputs whose values decide the formula
    choices: Mapping[str, Collection[Any]] = field(default_factory=dict)  # all that is supported of an attribute
    outputs: int | None = None  # how many are supported, where that is not all
    domain: str = ""
    # For each input that is indices: the sizes of the axes that they index, from the node and all inputs' shapes.
    indexed: Mapping[int, Callable[..., Shape]] = field(default_factory=dict)
    # For an operator that ONNX has no schema of: the positions of the inputs, and the attributes, that are supported.
    inputs: Collection[int] | None = None
    attributes: Mapping[str, type] | None = None
    keeps_weights: bool = False  # whether a constant matrix goes unfolded, so that its product can see the levels

    def first(self, call: NodeCall) -> Operand:
        """Its first output."""
        outputs = self.define(call)
        found = outputs if isinstance(outputs, Operand) else outputs[0]
        assert found is not None
        return found


def runtime_rule(define: Callable[[NodeCall], Any], inputs: int, **attributes: type) -> Rule:
    return Rule(define, domain=RUNTIME, inputs=range(inputs), attributes=attributes)

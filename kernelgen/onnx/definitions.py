"""From a node to formulas, for standard and custom operators. The types of its outputs come from those."""

from collections.abc import Callable, Mapping, Sequence
from types import MappingProxyType
from typing import NamedTuple

import kernelgen as kg
from kernelgen.compute.tensor import stand_in
from kernelgen.errors import CompilerError
from kernelgen.graph.dims import dim, stored_shape
from kernelgen.graph.flow import size_at
from kernelgen.graph.nodes import ModelError, Node, Type
from kernelgen.onnx.calls import Array, NodeCall, Rule
from kernelgen.onnx.operands import Operand
from kernelgen.onnx.operators import (
    attention,
    block_quantization,
    elementwise,
    gathers,
    normalization,
    products,
    quantization,
    reductions,
    resizing,
    rotary,
    runtime_attention,
    runtime_fusions,
    scatters,
    shapes,
    trigonometry,
    windows,
)

Definition = Callable[[Node, Sequence[kg.Tensor | None]], Sequence[kg.Tensor]]
Custom = Mapping[tuple[str, str], Definition]

_MODULES = (
    attention,
    block_quantization,
    elementwise,
    gathers,
    normalization,
    products,
    quantization,
    reductions,
    resizing,
    rotary,
    runtime_attention,
    runtime_fusions,
    scatters,
    shapes,
    trigonometry,
    windows,
)
RULES: Mapping[str, Rule] = {op: rule for module in _MODULES for op, rule in module.RULES.items()}


class NodeOutput(NamedTuple):
    """An ONNX node's output: its type, and the tensor that computes it."""

    type: Type
    tensor: kg.Tensor | None  # None if it is empty


def custom_for(node: Node, custom: Custom) -> Definition | None:
    return custom.get((node.domain, node.op)) or custom.get(("", node.op))


def rule_for(node: Node) -> Rule | None:
    rule = RULES.get(f"{node.domain}.{node.op}") or RULES.get(node.op)
    return rule if rule and rule.domain == node.domain else None


def placeholders(node: Node, types: Mapping[str, Type]) -> list[kg.Tensor | None]:
    kinds = [types[name] if name else None for name in node.inputs]
    return [
        stand_in(stored_shape(kind.shape), kind.dtype, f"x{position}") if kind and all(kind.shape) else None
        for position, kind in enumerate(kinds)
    ]


def _operand(tensor: kg.Tensor | None, kind: Type | None, sizes: Array | None) -> Operand | None:
    if kind and sizes is not None:
        return Operand(kind.shape, kind.dtype, lambda *at: size_at(sizes, at))
    if tensor is None:
        return kind and Operand.of(None, kind)
    is_stated = kind and (not kind.shape or tensor.buffer.lengths)
    return Operand.of(tensor, Type(kind.shape if kind and is_stated else tensor.shape, tensor.dtype))


def standard_results(
    node: Node,
    types: Mapping[str, Type],
    constants: Mapping[str, Array],
    tensors: Sequence[kg.Tensor | None],
    symbolic: Mapping[str, Array] = MappingProxyType({}),
) -> list[NodeOutput | None]:
    """None stands for an omitted output."""
    if (rule := rule_for(node)) is None:
        raise ModelError(f"{node} is not supported")
    kinds = [types.get(name) if name else None for name in node.inputs]
    try:
        given = list(map(_operand, tensors, kinds, map(symbolic.get, node.inputs)))
        returned = rule.define(call := NodeCall(node, given, constants, symbolic))
        for position, sizes_of in rule.indexed.items():
            if call.optional(position) and (sizes := sizes_of(node, *(its.shape if its else () for its in kinds))):
                gathers.require_in_range(call, sizes, position)
        operands = dict(enumerate([returned] if isinstance(returned, Operand) else returned))
        results: list[NodeOutput | None] = []
        for position, name in enumerate(node.outputs):
            if (y := operands.get(position) if name else None) is None and name:
                raise ModelError(f"its output {position} is not supported")
            results.append(NodeOutput(Type(y.shape, y.dtype), y.tensor(f"y{position or ''}")) if y else None)
        return results
    except CompilerError as error:
        raise ModelError(f"{node}: {error}") from error


def custom_results(node: Node, definition: Definition, tensors: Sequence[kg.Tensor | None]) -> list[NodeOutput | None]:
    try:
        returned = definition(node, tensors)
    except Exception as error:  # a user's code may raise anything
        raise ModelError(f"{node}: its custom definition failed: {type(error).__name__}: {error}") from error
    count = len(node.outputs)
    if not isinstance(returned, Sequence) or [isinstance(each, kg.Tensor) for each in returned] != [True] * count:
        raise ModelError(f"{node}: its custom definition must return a list of {count} tensors, not {returned!r:.80}")
    results: list[NodeOutput | None] = []
    for position, (name, tensor) in enumerate(zip(node.outputs, returned, strict=True)):
        kind, is_new = Type(tuple(map(dim, tensor.shape)), tensor.dtype), tensor not in (*tensors, *returned[:position])
        results.append(NodeOutput(kind, tensor if is_new else Operand.of(tensor, kind).tensor("y")) if name else None)
    return results

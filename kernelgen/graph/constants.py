"""Works out at compile time the parts of formulas that read only constants."""

import dataclasses

from kernelgen.compute.evaluator import tensor_of
from kernelgen.compute.operator import Formula, is_carried
from kernelgen.derive.structure import volume
from kernelgen.expr.nodes import Expr, Load, Op, Var, const, sizes_in
from kernelgen.expr.simplify import replaced
from kernelgen.graph.flow import Flow, element
from kernelgen.graph.quantized_products import blocks_of, is_constant


def _stored(flow: Flow, part: Expr, axes: list[Var]) -> Expr:
    axes = axes or [Var("i", 1)]
    formula = Formula(flow.buffer("w", part.dtype, (axis.extent for axis in axes)), tuple(axes), part)
    values = tensor_of(formula, {buffer.name: flow.constants[buffer] for buffer in part.buffers})
    return const(values.item(), part.dtype) if values.size == 1 else element(flow.constant(values), axes)


def _hoisted(flow: Flow, formula: Formula) -> Formula:
    every = (*formula.axes, *formula.reduce_axes)
    parts: dict[Expr, Expr] = {}
    seen, stack = set(), [formula.body]
    while stack:
        if (node := stack.pop()) in seen or not node.buffers:
            continue
        seen.add(node)
        is_known = node.buffers <= flow.constants.keys() and not sizes_in(node) and not is_carried(node)
        if node.dtype in ("float32", "float64") and is_known:
            size = volume(node.variables)
            # Weights that are only widened stay narrow in memory.
            is_work = isinstance(node, Op) and not (node.name == "cast" and isinstance(node.args[0], Load))
            if size == 1 or (is_work and size <= max(buffer.size for buffer in node.buffers)):
                parts[node] = _stored(flow, node, [axis for axis in every if axis in node.variables])
                continue
        if not isinstance(node, Load):
            stack += node.children
    return dataclasses.replace(formula, body=replaced(formula.body, parts)) if parts else formula


def hoist_constants(flow: Flow) -> None:
    """A single number goes into the formula itself. Weights that are quantized by block stay so."""
    formulas, pinned, flow.formulas = flow.formulas, flow.pinned, []
    for formula in formulas:
        sources, buffer = formula.body.buffers, formula.buffer
        is_small = not buffer.lengths and any(buffer.size <= source.size for source in sources)
        if is_small and buffer.size > 1 and buffer not in pinned and is_constant(flow, formula.body):
            flow.constants[buffer] = tensor_of(formula, {source.name: flow.constants[source] for source in sources})
        else:
            flow.formulas.append(formula if blocks_of(flow, formula) else _hoisted(flow, formula))

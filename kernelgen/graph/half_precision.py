"""A CPU computes 16-bit floats in float32, so it is quicker to keep them in float32 between operators too."""

import dataclasses

import numpy as np

from kernelgen.compute.operator import Formula
from kernelgen.expr.dtypes import HALVES
from kernelgen.expr.nodes import Buffer, Const, Expr, Load, Op, const, loads_in
from kernelgen.expr.simplify import cast, rebuild
from kernelgen.graph.flow import Flow


def _widened(formula: Formula, wide: dict[Buffer, Buffer], rounds: bool) -> Formula:
    done: dict[Expr, Expr] = {}

    def visit(node: Expr) -> Expr:
        if node not in done:
            done[node] = change(node, [visit(child) for child in node.children])
        return done[node]

    def change(node: Expr, children: list[Expr]) -> Expr:
        if node.dtype not in HALVES:
            return node if tuple(children) == node.children else rebuild(node, children)
        match node:
            case Const():
                return const(node.value, "float32")
            case Load():
                return cast(Load(wide.get(node.buffer, node.buffer), tuple(children[:-1]), children[-1]), "float32")
            case Op("cast"):
                return cast(cast(children[0], node.dtype) if rounds else children[0], "float32")
        return rebuild(node, children)

    buffer = wide.get(formula.buffer, formula.buffer)
    return dataclasses.replace(formula, buffer=buffer, body=cast(visit(formula.body), buffer.dtype))


def widen_halves(flow: Flow) -> None:
    """The model's inputs and outputs keep their dtype, as do tables that are only looked up in. A `Cast` rounds."""
    reads = (read for formula in flow.formulas for read in loads_in(formula.body) if read.buffer in flow.constants)
    weights = dict.fromkeys(read.buffer for read in reads if not any(index.buffers for index in read.indices))
    pinned, wide = flow.pinned, {}
    for buffer in (*weights, *(formula.buffer for formula in flow.formulas)):
        if buffer.dtype in HALVES and buffer not in pinned:
            wide[buffer] = new = buffer._replace(dtype="float32")
            if buffer in flow.constants:
                flow.constants[new] = flow.constants[buffer].astype(np.float32)
            else:
                flow.origins[new] = flow.origins[buffer]
    if wide:
        casts = {at for at, node in enumerate(flow.graph.nodes) if node.op in ("Cast", "CastLike")}
        flow.formulas = [
            _widened(each, wide, not casts.isdisjoint(flow.origins[each.buffer][:1])) for each in flow.formulas
        ]
        flow.prune()

"""Gives each attention of a model one kernel, with its mask as a formula, so that hidden keys can be skipped."""

import functools

import numpy as np

from kernelgen.compute.attention import Attention, attentions
from kernelgen.derive.attention import is_online_by_default
from kernelgen.expr.conditions import at_most
from kernelgen.expr.dtypes import NARROW_FLOATS
from kernelgen.expr.nodes import Buffer, Expr, Load, const
from kernelgen.expr.simplify import select
from kernelgen.graph.flow import Flow, with_loads
from kernelgen.graph.inlining import inlined
from kernelgen.machine import Machine


def _fused(flow: Flow, machine: Machine) -> list[Attention]:
    """Weights are laid out for products of their own."""
    return [
        each
        for each in attentions(flow.formulas, flow.pinned)
        if is_online_by_default(each, machine)
        and flow.constants.keys().isdisjoint(
            each.value.buffers.union(*(its.body.buffers for its in each.products.values()))
        )
    ]


def _triangle(flow: Flow, buffer: Buffer) -> tuple[int, Expr, Expr] | None:
    """Of a constant whose matrices hold one number up to a diagonal and another beyond: that diagonal, and the two."""
    values = flow.constants.get(buffer)
    if values is None or values.ndim < 2 or min(values.shape[-2:]) < 2 or buffer.dtype in NARROW_FLOATS:
        return None
    first = values[(0,) * (values.ndim - 2)]
    low, high = first[-1, 0], first[0, -1]
    diagonal = int(np.count_nonzero(first[0] == low) - max(1, np.count_nonzero(first[:, 0] == high)))
    if not (values == np.where(np.tri(*first.shape, diagonal, bool), low, high)).all():
        return None
    return diagonal, const(low, buffer.dtype), const(high, buffer.dtype)


def inline_masks(flow: Flow, machine: Machine) -> None:
    """All layers may share a mask, which would be stored with the square of the length."""
    formulas, triangle = (
        {each.buffer: each for each in flow.formulas},
        functools.cache(functools.partial(_triangle, flow)),
    )

    def as_formula(read: Load) -> Expr:
        if (found := triangle(read.buffer)) is None:
            return read
        return select(at_most(read.indices[-1], read.indices[-2] + found[0]), *found[1:])

    for attention in _fused(flow, machine):
        for buffer in attention.members - {each.buffer for each in attention.products} | {attention.head.buffer}:
            while masks := sorted(formulas[buffer].body.buffers & attention.masks):
                formulas[buffer] = inlined(formulas[buffer], formulas[masks[0]])
                flow.origins[buffer] += flow.origins[masks[0]]
            formulas[buffer] = with_loads(formulas[buffer], as_formula)
    flow.formulas = list(formulas.values())


def attention_homes(flow: Flow, machine: Machine) -> dict[Buffer, Buffer]:
    """For each tensor of an attention, its last."""
    found = _fused(flow, machine)
    return {buffer: each.head.buffer for each in found for buffer in (*each.members, each.head.buffer)}

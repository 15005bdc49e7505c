"""Gives each attention of a model one kernel, which computes its mask and reads its keys and values in rows."""

import dataclasses
import functools
from typing import cast

import numpy as np

from kernelgen.compute.attention import Attention, attentions
from kernelgen.compute.operator import Formula
from kernelgen.derive.attention import is_online_by_default
from kernelgen.derive.structure import moving, stride_along
from kernelgen.expr.conditions import at_most
from kernelgen.expr.dtypes import NARROW_FLOATS
from kernelgen.expr.nodes import Buffer, Const, Expr, Load, Op, Var, const, length_of, load, loads_in
from kernelgen.expr.simplify import replaced, select, substitute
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
    diagonal = int(np.sum(first[0] == low)) - max(1, int(np.sum(first[:, 0] == high)))
    if np.any(values != np.where(np.tri(first.shape[0], first.shape[1], diagonal, bool), low, high)):
        return None
    return diagonal, const(low, buffer.dtype), const(high, buffer.dtype)


def _inline_masks(flow: Flow, found: list[Attention]) -> None:
    """All layers may share a mask, which would be stored with the square of the length."""
    formulas, triangle = (
        {each.buffer: each for each in flow.formulas},
        functools.cache(functools.partial(_triangle, flow)),
    )

    def as_formula(read: Load) -> Expr:
        if (found := triangle(read.buffer)) is None:
            return read
        return select(at_most(read.indices[-1], read.indices[-2] + found[0]), *found[1:])

    for attention in found:
        for buffer in attention.members - {each.buffer for each in attention.products} | {attention.head.buffer}:
            while masks := sorted(formulas[buffer].body.buffers & attention.masks):
                formulas[buffer] = inlined(formulas[buffer], formulas[masks[0]])
                flow.origins[buffer] += flow.origins[masks[0]]
            formulas[buffer] = with_loads(formulas[buffer], as_formula)
    flow.formulas = list(formulas.values())


def _is_light(formula: Formula) -> bool:
    """Whether it only moves or repeats a tensor, and perhaps scales it."""
    match formula:
        case Formula(_, _, Load() as read, None) | Formula(_, _, Op("mul", (Load() as read, Const())), None):
            return read.buffers == {read.buffer}
    return False


def _lies_in_rows(read: Expr, row: Var, along: Var) -> bool:
    (element,) = loads_in(read)
    return stride_along(element, [along]) == 1 and stride_along(element, [row]) == along.extent


class _Operands:
    """Keys and values are best read a whole row after another. In a cache they lie so, and need no copy."""

    def __init__(self, flow: Flow) -> None:
        self._flow, self._readers, self._pinned = flow, flow.readers(), flow.pinned
        self.formulas = {each.buffer: each for each in flow.formulas}  # by the buffers that they had

    def improve(self, reader: Buffer, row: Var, along: Var) -> None:
        for read in loads_in(self.formulas[reader].body):
            if {row, along} <= read.variables and read.buffer in self.formulas:
                better = self._source(reader, read, row, along) or self._turned(read, row, along)
                formula = self.formulas[reader]
                self.formulas[reader] = dataclasses.replace(formula, body=replaced(formula.body, {read: better}))

    def _source(self, reader: Buffer, read: Load, row: Var, along: Var) -> Expr | None:
        found, source, origins = None, cast(Expr, read), list[int]()
        while (producer := self.formulas.get((element := loads_in(source)[0]).buffer)) and _is_light(producer):
            body = substitute(producer.body, dict(zip(producer.axes, element.indices, strict=True)))
            source, origins = replaced(source, {element: body}), origins + self._flow.origins[element.buffer]
            if _lies_in_rows(source, row, along):
                found = source
                self._flow.origins[reader] += origins
        return found

    def _turned(self, read: Load, row: Var, along: Var) -> Load:
        """What only this reads is stored in rows."""
        producer, is_private = self.formulas[read.buffer], len(self._readers[read.buffer]) == 1
        if producer.reducer or read.buffer in self._pinned or not is_private or read.indices[-2:] != (along, row):
            return read
        axes = (*producer.axes[:-2], *producer.axes[:-3:-1])
        buffer = self._flow.like(read.buffer, map(length_of, axes))
        self.formulas[read.buffer] = dataclasses.replace(producer, buffer=buffer, axes=axes)
        return load(buffer, (*read.indices[:-2], row, along))


def _improve_operands(flow: Flow, found: list[Attention]) -> None:
    operands = _Operands(flow)
    for attention in found:
        for read, product in attention.products.items():
            if attention.key in read.indices and len(depth := moving(product.reduce_axes)) == 1:
                operands.improve(read.buffer, product.axes[read.indices.index(attention.key)], depth[0])
        if attention.head.reducer:
            operands.improve(attention.head.buffer, moving(attention.head.reduce_axes)[0], attention.column)
    flow.formulas = list(operands.formulas.values())


def prepare_attention(flow: Flow, machine: Machine) -> None:
    if found := _fused(flow, machine):
        _inline_masks(flow, found)
        _improve_operands(flow, found)
        flow.prune()


def attention_homes(flow: Flow, machine: Machine) -> dict[Buffer, Buffer]:
    """For each tensor of an attention, its last."""
    found = _fused(flow, machine)
    return {buffer: each.head.buffer for each in found for buffer in (*each.members, each.head.buffer)}

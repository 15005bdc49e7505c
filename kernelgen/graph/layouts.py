"""Chooses how tensors lie in memory: channels last, and weights in the order in which their product reads them."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from kernelgen.compute.evaluator import Array
from kernelgen.compute.operator import Formula
from kernelgen.derive.structure import moving, products_in
from kernelgen.expr.division import floordiv, mod
from kernelgen.expr.dtypes import size_of
from kernelgen.expr.nodes import ZERO, Buffer, Expr, Load, Var, length_of, load, loads_in
from kernelgen.expr.simplify import replaced
from kernelgen.graph.flow import Flow, axes_of, element, with_loads
from kernelgen.machine import Cpu, Machine

_CHANNELS = 8  # fewer are not worth a copy that puts them last


def is_plain(read: Load) -> bool:
    """Whether each index is an axis of its own that covers the whole dimension."""
    pairs = [(at, size) for at, size in zip(read.indices, read.buffer.shape, strict=True) if size > 1]
    return all(isinstance(at, Var) and at.extent == size for at, size in pairs) and len(set(pairs)) == len(pairs)


def weights_of(flow: Flow, formula: Formula) -> Load | None:
    """The constant of a sum of products, if it differs between the sums and can be laid out anew."""
    body = formula.body
    if formula.reducer != "add" or not products_in(body):
        return None
    found = [read for read in loads_in(body) if read.buffer in flow.constants and read.variables & set(formula.axes)]
    return found[0] if len(found) == 1 and is_plain(found[0]) else None


def along(flow: Flow, read: Load, axes: Sequence[Var]) -> Array:
    """A plain read's constant, with one dimension for each of its axes, in this order."""
    own = [at for at in read.indices if at is not ZERO]
    return flow.constants[read.buffer].squeeze().transpose([own.index(axis) for axis in axes])


def _innermost(read: Load) -> Expr:
    return next((at for at, size in zip(read.indices[::-1], read.buffer.shape[::-1], strict=True) if size > 1), ZERO)


class _Turner:
    def __init__(self, flow: Flow) -> None:
        self._flow, self._pinned = flow, flow.pinned
        self._turned: dict[Buffer, tuple[Buffer, list[int]]] = {}
        self._leaders: set[Buffer] = set()  # whose readers take over their order
        self._copies: dict[tuple[Buffer, int], Buffer] = {}
        self.formulas: list[Formula] = []

    def add(self, formula: Formula) -> None:
        formula = with_loads(formula, self._redirected)
        if weights := weights_of(self._flow, formula):
            last = [axis for axis in formula.axes if axis in weights.variables]
            formula = self._depth_last(formula, weights)
            last = [] if moving(formula.axes)[-1] in last else last
        else:
            last = self._followed(formula)
        if last and formula.buffer not in self._pinned:
            axes = (*(axis for axis in formula.axes if axis not in last), *last)
            buffer = self._flow.like(formula.buffer, map(length_of, axes))
            self._turned[formula.buffer] = buffer, [formula.axes.index(axis) for axis in axes]
            self._leaders.add(buffer)
            formula = self._matched(dataclasses.replace(formula, buffer=buffer, axes=axes), last[-1])
        self.formulas.append(formula)

    def _redirected(self, read: Load) -> Load:
        buffer, order = self._turned.get(read.buffer, (read.buffer, range(len(read.indices))))
        return load(buffer, (read.indices[at] for at in order))

    def _followed(self, formula: Formula) -> list[Var]:
        led = [read for read in loads_in(formula.body) if read.buffer in self._leaders]
        used = _innermost(max(led, key=lambda read: read.buffer.size)).variables if led else frozenset()
        return [axis for axis in formula.axes if axis in used] if len(used) == 1 else []

    def _depth_last(self, formula: Formula, weights: Load) -> Formula:
        """The data's channels become its last dimension, and the innermost reduction axis."""
        for data in loads_in(formula.body):
            plain = [axis for axis in moving(formula.axes + formula.reduce_axes) if axis in data.indices]
            if data is not weights and (shared := [axis for axis in plain if axis in weights.variables]):
                formula = self._matched(formula, max(shared, key=lambda axis: axis.extent), data)
        inner = {var for data in loads_in(formula.body) if data is not weights for var in _innermost(data).variables}
        return dataclasses.replace(formula, reduce_axes=tuple(sorted(formula.reduce_axes, key=inner.__contains__)))

    def _matched(self, formula: Formula, axis: Var, only: Load | None = None) -> Formula:
        """What it reads across the grain of that axis is copied first, once for all readers."""

        def change(read: Load) -> Load:
            is_across = axis in read.indices and axis not in _innermost(read).variables and axis.extent >= _CHANNELS
            if not is_across or only not in (None, read) or (only is None and formula.reducer):
                return read
            at, source = read.indices.index(axis), read.buffer
            order = [*(other for other in range(len(source.shape)) if other != at), at]
            if (source, at) not in self._copies:
                self._copies[source, at] = self._copy(source, order, formula)
            return load(self._copies[source, at], (read.indices[place] for place in order))

        return with_loads(formula, change)

    def _copy(self, source: Buffer, order: list[int], reader: Formula) -> Buffer:
        flow, axes = self._flow, axes_of(source)
        if source in flow.constants:
            return flow.constant(flow.constants[source].transpose(order), flow.ranges.get(source))
        copy = flow.buffer("turned", source.dtype, (source.actual_shape[at] for at in order))
        flow.origins[copy] = flow.origins[reader.buffer][:1]
        self.formulas.append(Formula(copy, tuple(axes[at] for at in order), element(source, axes)))
        return copy


def put_channels_last(flow: Flow) -> None:
    """A product with weights is stored with the weights' own axes last, and what is computed from it follows suit.

    Vectors then run along channels, whatever the size of the image, and the data needs no packing.
    """
    turner = _Turner(flow)
    for formula in flow.formulas:
        turner.add(formula)
    flow.formulas = turner.formulas


def in_panels(
    flow: Flow,
    values: Array,
    others: Sequence[Var],
    depth: Sequence[Expr],
    column: Var,
    width: int,
    usual: tuple[float, float] | None,
) -> Load:
    """A read of a new constant. `values` has a dimension for each of the indices, in their order here."""
    values = np.pad(values, [*[(0, 0)] * (values.ndim - 1), (0, -column.extent % width)])
    panels = np.moveaxis(values.reshape(*values.shape[:-1], -1, width), -2, len(others))
    return load(flow.constant(panels, usual), (*others, floordiv(column, width), *depth, mod(column, width)))


def _packed(flow: Flow, formula: Formula, weights: Load, machine: Machine) -> Load:
    others = [axis for axis in formula.axes if axis in weights.variables]
    depth = [axis for axis in formula.reduce_axes if axis in weights.variables]
    usual = flow.ranges.get(weights.buffer)
    if not isinstance(machine, Cpu):
        # Integer tensor cores take both operands along the depth.
        axes = [*others, *depth] if size_of(weights.dtype) == 1 else [*others[:-1], *depth, others[-1]]
        return element(flow.constant(along(flow, weights, axes), usual), axes)
    *others, column = others
    values, lanes = along(flow, weights, [*others, *depth, column]), machine.vector_bytes // size_of(formula.body.dtype)
    is_shared = any(column in read.variables for read in loads_in(formula.body) if read is not weights)
    if is_shared:
        return element(flow.constant(values, usual), [*others, *depth, column])
    width = lanes * min(machine.vector_registers // 8, -(-column.extent // lanes))
    return in_panels(flow, values, others, depth, column, width, usual)


def pack_weights(flow: Flow, machine: Machine) -> None:
    """On a CPU, into panels as wide as a register tile, so that the kernel reads them straight through."""
    for at, formula in enumerate(flow.formulas):
        if (weights := weights_of(flow, formula)) and moving(formula.axes)[-1] in weights.variables:
            body = replaced(formula.body, {weights: _packed(flow, formula, weights, machine)})
            flow.formulas[at] = dataclasses.replace(formula, body=body)

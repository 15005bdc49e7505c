"""Puts sums of products of bytes on a machine's integer instructions. All of these sums are exact.

| machine | operation | data |
|---|---|---|
| a GPU | a plain product, for the tensor cores | signed bytes |
| a CPU with dot products of bytes, such as VNNI | `dot4` | four unsigned bytes in a word |
| an earlier x86, if no pair of products can overflow 16 bits | `pairs` | the same |
| an earlier x86 otherwise | `dot2` | two int16 in a word |
"""

import dataclasses
import functools

import numpy as np

from kernelgen.compute.evaluator import Array
from kernelgen.compute.operator import Formula
from kernelgen.derive.structure import moving
from kernelgen.expr.conditions import below
from kernelgen.expr.dtypes import size_of
from kernelgen.expr.nodes import ZERO, Buffer, Expr, Load, Op, Var, const, load
from kernelgen.expr.simplify import cast, make, select
from kernelgen.graph.flow import Flow, axes_of, element
from kernelgen.graph.layouts import along, weights_of
from kernelgen.graph.quantized_products import BYTES, channel_of
from kernelgen.machine import Cpu, Machine

ANY_WORD = (-(2**31), 2**31 - 1)
_SHIFTS = {("int8", "uint8"): 128, ("uint8", "int8"): -128}


def words_of(flow: Flow, buffer: Buffer) -> Buffer:
    """A view, in which the last dimension is shorter."""
    words = flow.buffer("x", "int32", (*buffer.actual_shape[:-1], buffer.shape[-1] * size_of(buffer.dtype) // 4))
    flow.views[words], flow.ranges[words] = buffer, ANY_WORD
    return words


def _fits_in_pairs(weights: Array) -> bool:
    """Whether any unsigned bytes times two neighbours give a sum that fits 16 bits."""
    pairs = weights.reshape(-1, 2).astype(np.int16)
    return bool(np.abs(pairs[:, 0] + pairs[:, 1]).max() <= 128)


class _Lowering:
    def __init__(self, flow: Flow, machine: Machine) -> None:
        self._flow, self._machine = flow, machine
        self._converted: dict[tuple[Buffer, int, str], Buffer] = {}
        self.formulas: list[Formula] = []

    def _add(self, stage: str, axes: tuple[Var, ...], body: Expr, origin: Formula) -> Buffer:
        self.formulas.append(new := self._flow.formula(stage, axes, body, origin))
        return new.buffer

    def _convert(self, source: Buffer, at: int, dtype: str, origin: Formula) -> Buffer:
        """On a CPU in words, along the same dimension. On a GPU with the channels last."""
        axes, shift = axes_of(source), _SHIFTS.get((source.dtype, dtype), 0)
        others, channel, is_last = (*axes[:at], *axes[at + 1 :]), axes[at], at == len(axes) - 1

        def level(place: Expr) -> Expr:
            indices = element(source, axes).indices
            wide = cast(read := load(source, (*indices[:at], place, *indices[at + 1 :])), "int32")
            return make("add", wide, const(shift, "int32")) if shift else read

        each = 4 // size_of(dtype) if isinstance(self._machine, Cpu) else 1
        if each == 1 or (is_last and channel.extent % each == 0):
            if source.dtype != dtype or not is_last:
                source = self._add("levels", (*others, channel), cast(level(channel), dtype), origin)
            return words_of(self._flow, source) if each > 1 else source
        word, bits, fields = Var("word", -(-channel.extent // each)), 32 // each, []
        for place in range(min(each, channel.extent)):
            index = (word if word.extent > 1 else ZERO) * each + place
            field = select(below(index, channel.extent), cast(level(index), "int32"), const(0, "int32"))
            fields.append(make("shl", make("bitand", field, const(2**bits - 1, "int32")), const(bits * place, "int32")))
        words = self._add(
            "words",
            (*axes[:at], word, *axes[at + 1 :]),
            functools.reduce(functools.partial(make, "bitor"), fields),
            origin,
        )
        self._flow.ranges[words] = ANY_WORD
        return words

    def add(self, formula: Formula, data: Load, weights: Load, channel: Var) -> None:
        flow, machine, own = self._flow, self._machine, [axis for axis in formula.axes if axis in weights.variables]
        window = [axis for axis in moving(formula.reduce_axes) if axis is not channel]
        values, dtype, name = along(flow, weights, [*own, *window, channel]), "int8", "mul"

        def in_groups(size: int) -> Array:
            return np.ascontiguousarray(np.pad(values, [*[(0, 0)] * (values.ndim - 1), (0, -channel.extent % size)]))

        table, usual = values, (-127, 127)
        if isinstance(machine, Cpu) and (machine.has_dot4 or _fits_in_pairs(in_groups(4))):
            table, usual = in_groups(4).view(np.int32), ANY_WORD
            dtype, name = "uint8", "dot4" if machine.has_dot4 else "pairs"
        elif isinstance(machine, Cpu):
            table, usual, dtype, name = in_groups(2).view(np.int16), (-(2**15), 2**15 - 1), "int16", "dot2"
        key = (data.buffer, at := data.indices.index(channel), dtype)
        if key not in self._converted:
            self._converted[key] = self._convert(*key, formula)
        depth = (*window, word := Var(channel.name, table.shape[-1]))
        others = [*data.indices[:at], *data.indices[at + 1 :]]
        others.insert(at if isinstance(machine, Cpu) else len(others), word if word.extent > 1 else ZERO)
        a = load(self._converted[key], others)
        b = element(flow.constant(table, usual), [*own, *depth])
        body = make(name, cast(a, "int32"), cast(b, "int32")) if name == "mul" else make(name, a, b)
        product = dataclasses.replace(
            formula, body=make("sum_halves", body) if name == "pairs" else body, reduce_axes=depth
        )
        if shift := _SHIFTS.get((data.dtype, dtype)):
            self.formulas.append(total := flow.formula("total", formula.axes, product.body, formula, depth))
            sums = values.sum(tuple(range(len(own), values.ndim)), np.int32) * np.int32(shift)
            exact = make("sub", element(total.buffer, total.axes), element(flow.constant(sums, (-999, 999)), own))
            product = Formula(formula.buffer, formula.axes, exact)
        self.formulas.append(product)


def _operands(flow: Flow, formula: Formula) -> tuple[Load, Load, Var] | None:
    """The data, the weights and the channel."""
    match formula.body:
        case Op("mul", (Op("cast", (Load() as data,)), Op("cast", (Load() as weights,))), "int32"):
            is_whole = weights is weights_of(flow, formula) and weights.variables >= set(moving(formula.reduce_axes))
            if is_whole and data.dtype in BYTES and weights.dtype == "int8" and (channel := channel_of(data, formula)):
                return data, weights, channel
    return None


def lower_byte_products(flow: Flow, machine: Machine) -> None:
    lowering = _Lowering(flow, machine)
    for formula in flow.formulas:
        if operands := _operands(flow, formula):
            lowering.add(formula, *operands)
        else:
            lowering.formulas.append(formula)
    flow.formulas = lowering.formulas
    flow.prune()

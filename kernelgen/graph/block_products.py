"""On a CPU, weights with a scale for each block stay as narrow as they are, in panels, and are decoded in registers.

Float data meets them in float32. Data that is quantized by block meets them in integers, up to 32 products at a time.
"""

import functools
from collections.abc import Sequence

import numpy as np

from kernelgen.compute.evaluator import Array
from kernelgen.compute.operator import Formula
from kernelgen.derive.structure import moving
from kernelgen.expr.nodes import ZERO, Const, Expr, Load, Var, const, load
from kernelgen.expr.simplify import cast, make, substitute
from kernelgen.graph.byte_products import ANY_WORD, words_of
from kernelgen.graph.flow import Flow, element
from kernelgen.graph.layouts import in_panels
from kernelgen.graph.quantized_products import Blocks, Factor, blocks_of, factor_of, tabulated
from kernelgen.machine import Cpu

_RUN = 32  # products of a nibble and a byte that two sums of 16 bits can always hold
_LOW_NIBBLES = const(0x0F0F0F0F, "int32")


def _position(axis: Var) -> Expr:
    return axis if axis.extent > 1 else ZERO


class _Lowering:
    def __init__(self, flow: Flow, formula: Formula, blocks: Blocks, cpu: Cpu) -> None:
        self._flow, self._formula, self._blocks, self._cpu = flow, formula, blocks, cpu
        self._column, weights = moving(formula.axes)[-1], blocks.weights
        self._axes = [self._column, *blocks.block]
        levels = tabulated(flow, weights.levels, [*self._axes, blocks.within])
        least, most = int(levels.min()), int(levels.max())
        self._bits = 4 if most - min(least, 0) < 16 else 8
        self._levels = (levels - levels.dtype.type(least)).view(np.uint8) if least < 0 else levels.view(np.uint8)
        self._zeros = tabulated(flow, weights.zero, self._axes) - np.float32(min(least, 0))
        self._scales = tabulated(flow, weights.scale or const(1, "float32"), self._axes)

    def _read(self, values: Array, more: Sequence[Expr], vectors: int, usual: tuple[float, float]) -> Load:
        """`values` has the columns first, then the blocks, and then a dimension for each further index."""
        width = self._cpu.vector_bytes // 4 * vectors
        depth = [*self._blocks.block, *more]
        return in_panels(self._flow, np.moveaxis(values, 0, -1), [], depth, self._column, width, usual)

    def _zero(self, vectors: int) -> Expr:
        zeros = self._zeros
        if (zeros == zeros.flat[0]).all():
            return const(zeros.flat[0], "float32")
        is_byte = (np.clip(np.rint(zeros), 0, 255) == zeros).all()
        read = self._read(zeros.astype(np.uint8) if is_byte else zeros, [], vectors, (0, 15))
        return cast(cast(read, "int32") if is_byte else read, "float32")

    def _words(self, low: Array, high: Array) -> Array:
        packed = self._levels if self._bits == 8 else (low | high << 4).reshape(*self._levels.shape[:-1], -1)
        return np.ascontiguousarray(packed).view(np.int32)

    def in_floats(self) -> list[Formula]:
        within, each, vectors = self._blocks.within, 32 // self._bits, self._cpu.vector_registers // 8
        word, field = Var(within.name, within.extent // each), Var(f"{within.name}_field", each)
        words = self._words(self._levels[..., ::2], self._levels[..., 1::2])
        shifted = make("shr", self._read(words, [_position(word)], vectors, ANY_WORD), cast(field * self._bits, "int32"))
        level = cast(make("bitand", shifted, const(2**self._bits - 1, "int32")), "float32")
        scale, zero = self._read(self._scales, [], vectors, (0.001, 0.01)), self._zero(vectors)
        weight = make("add", make("mul", make("neg", zero), scale), make("mul", level, scale))
        body = make("mul", substitute(self._blocks.data, {within: _position(word) * each + field}), weight)
        formula = self._formula
        return [Formula(formula.buffer, formula.axes, body, "add", (*self._blocks.block, word, field))]

    def _products(self, levels: Load, run: Var, length: int) -> Expr:
        """The sum over one run of a block. A word's low nibbles meet one word of the data, and its high the next."""
        halves = self._levels.reshape(*self._levels.shape[:-1], -1, 2, 4)
        words, view = self._words(halves[..., 0, :], halves[..., 1, :]), words_of(self._flow, levels.buffer)
        count = length * self._bits // 32
        table = self._read(words, [first := _position(run) * count], 1, ANY_WORD)
        unsigned: list[Expr] = [load(table.buffer, (*table.indices[:-2], first + at, table.indices[-1])) for at in range(count)]
        if self._bits == 4:
            parts = (part for word in unsigned for part in (word, make("shr", word, const(4, "int32"))))
            unsigned = [make("bitand", part, _LOW_NIBBLES) for part in parts]
        signed = [load(view, (*levels.indices[:-1], _position(run) * (length // 4) + at)) for at in range(length // 4)]
        pairs = zip(unsigned, signed, strict=True)
        if self._cpu.has_dot4 or self._bits == 8:
            return functools.reduce(functools.partial(make, "add"), (make("dot4", *pair) for pair in pairs))
        return make("sum_halves", functools.reduce(functools.partial(make, "add_halves"), (make("pairs", *pair) for pair in pairs)))

    def in_integers(self, levels: Load, scale: Expr) -> list[Formula]:
        formula, block, within = self._formula, self._blocks.block, self._blocks.within
        length = int(np.gcd(within.extent, _RUN))
        run, inner, zero = Var(within.name, within.extent // length), Var(f"{within.name}_run", length), self._zero(1)
        level = cast(cast(substitute(levels, {within: _position(run) * length + inner}), "int32"), "float32")
        rows, is_uniform = [axis for axis in formula.axes if axis is not self._column], isinstance(zero, Const)
        sums = self._flow.formula("sums", [*rows, *block, run], make("mul", level, zero) if is_uniform else level, formula, [inner])
        offset: Expr = element(sums.buffer, sums.axes)
        centred = make("sub", cast(self._products(levels, run, length), "float32"), offset if is_uniform else make("mul", offset, zero))
        body = make("mul", centred, make("mul", scale, self._read(self._scales, [], 1, (1e-5, 1e-4))))
        return [sums, Formula(formula.buffer, formula.axes, body, "add", (*block, run))]


def _lowered(flow: Flow, formula: Formula, cpu: Cpu) -> list[Formula]:
    if not (blocks := blocks_of(flow, formula)):
        return [formula]
    lowering, within = _Lowering(flow, formula, blocks, cpu), blocks.within
    match data := factor_of(blocks.data):
        case Factor(Load(buffer, (*others, last)) as levels, Const(0), Expr() as scale) if data and last is within:
            is_apart = all(within not in each.variables for each in (*others, scale))
            if buffer.dtype == "int8" and buffer.shape[-1] == within.extent and is_apart:
                return lowering.in_integers(levels, scale)
    return lowering.in_floats()


def lower_block_products(flow: Flow, cpu: Cpu) -> None:
    flow.formulas = [new for formula in flow.formulas for new in _lowered(flow, formula, cpu)]
    flow.prune()

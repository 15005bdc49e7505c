"""On a CPU, weights with a scale for each block stay as narrow as they are, in panels, and are decoded in registers.

Float data meets them in float32. Data that is quantized by block meets them in integers, up to 32 products at a time.
"""

import functools
import math
from collections.abc import Iterable

import numpy as np

from kernelgen.compute.evaluator import Array
from kernelgen.compute.operator import Formula
from kernelgen.derive.structure import moving, volume
from kernelgen.expr.division import floordiv, mod
from kernelgen.expr.nodes import ZERO, Const, Expr, Load, Var, const, load
from kernelgen.expr.simplify import cast, make, substitute
from kernelgen.graph.byte_products import ANY_WORD, words_of
from kernelgen.graph.flow import Flow, element
from kernelgen.graph.layouts import in_panels
from kernelgen.graph.quantized_products import Blocks, Factor, blocks_of, factor_of, tabulated
from kernelgen.machine import Cpu

_FEW_ROWS = 4
_INTEGER_RUN = 32  # products of a nibble and a byte that two sums of 16 bits can always hold
_LOW_NIBBLES = const(0x0F0F0F0F, "int32")


def _position(axis: Var) -> Expr:
    return axis if axis.extent > 1 else ZERO


def _total(name: str, terms: Iterable[Expr]) -> Expr:
    return functools.reduce(functools.partial(make, name), terms)


def _shifted(name: str, word: Expr, count: Expr) -> Expr:
    return word if count is ZERO else make(name, word, cast(count, "int32"))


class _Lowering:
    def __init__(self, flow: Flow, formula: Formula, blocks: Blocks, cpu: Cpu) -> None:
        self._flow, self._formula, self._blocks, self._cpu = flow, formula, blocks, cpu
        self._column, weights = moving(formula.axes)[-1], blocks.weights
        axes = [self._column, *blocks.block]
        levels = tabulated(flow, weights.levels, [*axes, blocks.within])
        most, least = int(levels.max()), min(0, int(levels.min()))
        self._bits = 4 if least >= -8 and most < (8 if least else 16) else 8
        offset = 2 ** (self._bits - 1) if least else 0  # which makes them unsigned
        self._levels = levels.view(np.uint8) + np.uint8(offset)
        self._zeros = tabulated(flow, weights.zero, axes) + np.float32(offset)
        self._scales = tabulated(flow, weights.scale or const(1, "float32"), axes)

    def _read(self, values: Array, usual: tuple[float, float], *more: Expr) -> Load:
        """`values` has the columns first, then the blocks, and then a dimension for each further index."""
        depth, lanes = [*self._blocks.block, *more], self._cpu.vector_bytes // 4
        return in_panels(self._flow, np.moveaxis(values, 0, -1), [], depth, self._column, lanes, usual)

    def _zero(self) -> Expr:
        zeros = self._zeros
        if (zeros == zeros.flat[0]).all():
            return const(zeros.flat[0], "float32")
        is_byte = (np.clip(np.rint(zeros), 0, 255) == zeros).all()
        read = self._read(zeros.astype(np.uint8) if is_byte else zeros, (0, 15))
        return cast(cast(read, "int32") if is_byte else read, "float32")

    def _words(self, levels: Array, gap: int, place: Expr, count: int = 1) -> list[Expr]:
        """So many from a place in a block on. A byte's high nibble is the level `gap` places after its low one."""
        if self._bits == 4:
            halves = levels.reshape(*levels.shape[:-1], -1, 2, gap)
            levels = (halves[..., 0, :] | halves[..., 1, :] << 4).reshape(*levels.shape[:-1], -1)
        first = self._read(np.ascontiguousarray(levels).view(np.int32), ANY_WORD, place)
        return [load(first.buffer, (*first.indices[:-2], place + at, first.indices[-1])) for at in range(count)]

    def _sum(self, body: Expr, within: Var) -> Formula:
        return Formula(self._formula.buffer, self._formula.axes, body, "add", (*self._blocks.block, within))

    def in_floats(self) -> list[Formula]:
        """Few rows meet a word's weights in registers. For more it is a plain product, whose rule packs them."""
        within, bits, zero, each = self._blocks.within, self._bits, self._zero(), 32 // self._bits
        word, middle = Var(within.name, within.extent // each), 2 ** (bits - 1)
        is_signed = zero is const(middle, "float32")  # the sign bit then does the subtraction
        (fields,) = self._words(self._levels ^ np.uint8(middle * is_signed), 1, _position(word))
        scale = self._read(self._scales, (0.001, 0.01))

        def data(field: Expr) -> Expr:
            return substitute(self._blocks.data, {within: _position(word) * each + field})

        def weight(field: Expr) -> Expr:
            if is_signed:
                top = _shifted("shl", fields, -field * bits + (32 - bits))
                return cast(_shifted("shr", top, const(32 - bits)), "float32")
            level = make("bitand", _shifted("shr", fields, field * bits), const(2**bits - 1, "int32"))
            return make("sub", cast(level, "float32"), zero)

        if volume(self._formula.axes) > _FEW_ROWS * self._column.extent:
            field, block = Var("field:", each), self._blocks.block
            k = Var(within.name, volume((*block, within)))
            places = {field: mod(k, each), word: floordiv(mod(k, within.extent), each)}
            places |= dict.fromkeys(block, floordiv(k, within.extent))
            body = substitute(make("mul", data(field), make("mul", weight(field), scale)), places)
            return [Formula(self._formula.buffer, self._formula.axes, body, "add", (k,))]
        terms = [make("mul", data(const(at)), weight(const(at))) for at in range(each)]
        total = make("add", _total("add", terms[::2]), _total("add", terms[1::2]))  # two chains hide more latency
        return [self._sum(make("mul", total, scale), word)]

    def _products(self, levels: Load, run: Var) -> Expr:
        """The sum over one run. A word's low nibbles meet one word of the data, and its high ones the next."""
        count = self._blocks.within.extent // run.extent * self._bits // 32
        unsigned, view = (
            self._words(self._levels, 4, _position(run) * count, count),
            words_of(self._flow, levels.buffer),
        )
        if self._bits == 4:
            unsigned = [
                make("bitand", _shifted("shr", word, const(by)), _LOW_NIBBLES) for word in unsigned for by in (0, 4)
            ]
        first = _position(run) * len(unsigned)
        pairs = [(word, load(view, (*levels.indices[:-1], first + at))) for at, word in enumerate(unsigned)]
        if self._cpu.has_dot4 or self._bits == 8:
            return _total("add", (make("dot4", *pair) for pair in pairs))
        return make("sum_halves", _total("add_halves", (make("pairs", *pair) for pair in pairs)))

    def in_integers(self, levels: Load, scale: Expr) -> list[Formula]:
        formula, block, within, zero = self._formula, self._blocks.block, self._blocks.within, self._zero()
        length = math.gcd(within.extent, _INTEGER_RUN)
        run, inner = Var(within.name, within.extent // length), Var(f"{within.name}_run", length)
        level = cast(cast(substitute(levels, {within: _position(run) * length + inner}), "int32"), "float32")
        rows, is_uniform = [axis for axis in formula.axes if axis is not self._column], isinstance(zero, Const)
        term = make("mul", level, zero) if is_uniform else level
        sums = self._flow.formula("sums", [*rows, *block, run], term, formula, [inner])
        offset = element(sums.buffer, sums.axes)
        total = cast(self._products(levels, run), "float32")
        centred = make("sub", total, offset if is_uniform else make("mul", offset, zero))
        return [sums, self._sum(make("mul", centred, make("mul", scale, self._read(self._scales, (1e-5, 1e-4)))), run)]


def _lowered(flow: Flow, formula: Formula, cpu: Cpu) -> list[Formula]:
    if not (blocks := blocks_of(flow, formula)):
        return [formula]
    lowering, within = _Lowering(flow, formula, blocks, cpu), blocks.within
    match factor_of(blocks.data):
        case Factor(Load(buffer, (*others, last)) as levels, Const(0), Expr() as scale) if last is within:
            is_apart = all(within not in each.variables for each in (*others, scale))
            if buffer.dtype == "int8" and buffer.shape[-1] == within.extent and is_apart:
                return lowering.in_integers(levels, scale)
    return lowering.in_floats()


def lower_block_products(flow: Flow, cpu: Cpu) -> None:
    flow.formulas = [new for formula in flow.formulas for new in _lowered(flow, formula, cpu)]
    flow.prune()

"""Products with weights in 8-bit integers: weights symmetric for each output channel, and data for each tensor.

All else stays in float32. The steps into and out of integers are elementwise, so they fuse with their neighbours.
The lowest level stands for NaN or infinity, and every sum that meets it becomes NaN.
"""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from kernelgen.compute.definition import given_name
from kernelgen.compute.evaluator import Array
from kernelgen.compute.operator import Formula
from kernelgen.derive.structure import moving, volume
from kernelgen.expr.conditions import below
from kernelgen.expr.nodes import ZERO, Buffer, Expr, Load, Op, Var, const, length_of, load
from kernelgen.expr.simplify import cast, make, select
from kernelgen.graph.flow import Flow, axes_of, element
from kernelgen.graph.layouts import along, weights_of
from kernelgen.graph.quantized_products import channel_of

_DEEPEST = 2**31 // (255 * 127)  # so that no sum can overflow
_NAN, _NONE = const(math.nan, "float32"), const(0, "float32")


class Site(NamedTuple):
    """A product that can be done in integers."""

    name: str  # the same at any batch size and on any machine
    data: Load
    weights: Load
    channel: Var
    padding: Formula | None  # that of the data, if it only puts zeros around `source`
    source: Load


class Grid(NamedTuple):
    """An int8 quantization grid: level 1 to 255 stands for `step * stretch * (level - zero)`, stretched by channel."""

    step: float
    zero: int
    stretches: tuple[float, ...]

    @staticmethod
    def covering(lows: Array, highs: Array, is_symmetric: bool) -> "Grid":
        """By channel. One that stands out would leave the rest few levels, so it shares its excess with its weights."""
        sizes = np.maximum(-lows, highs).astype(np.float64)
        typical = float(np.median(sizes[sizes > 0])) if sizes.any() else 1
        stretches = np.sqrt(np.maximum(sizes / typical, 1))
        low, high = min(float((lows / stretches).min()), 0), max(float((highs / stretches).max()), 0)
        step = max(max(-low, high) / 127 if is_symmetric else (high - low) / 254, 1e-30)
        return Grid(step, 128 if is_symmetric else 1 + round(-low / step), tuple(stretches.tolist()))


class Probe(NamedTuple):
    """An extra output of a model, by which calibration finds the range of a product's data."""

    site: str
    shape: tuple[int, ...]
    channel_axis: int

    def ends(self, data: Array) -> Array:
        """The least and the greatest of each channel."""
        rows = np.moveaxis(data.reshape(self.shape), self.channel_axis, -1).reshape(-1, self.shape[self.channel_axis])
        return np.stack([rows.min(0), rows.max(0)])


def _site(flow: Flow, formula: Formula, producers: Mapping[Buffer, Formula]) -> Site | None:
    weights = weights_of(flow, formula)
    if weights is None or weights.dtype != "float32" or weights not in formula.body.children:
        return None
    (data,) = set(formula.body.children) - {weights}
    if not isinstance(data, Load) or data.buffers != {data.buffer} or volume(formula.reduce_axes) > _DEEPEST:
        return None
    channel = channel_of(data, formula)
    is_full = (
        set(moving(formula.reduce_axes)) <= weights.variables and np.isfinite(flow.constants[weights.buffer]).all()
    )
    if not channel or not is_full:
        return None
    node = flow.graph.nodes[flow.origins[formula.buffer][0]]
    site = Site(
        f"{node.outputs} {given_name(formula.buffer.name)} {channel.extent}", data, weights, channel, None, data
    )
    match producers.get(data.buffer):
        case Formula(_, axes, Op("select", (inside, Load() as source, outside)), None) as padding:
            own = axes[at := data.indices.index(channel)]
            is_through = source.indices[at : at + 1] == (own,) and source.buffer.shape[at] == own.extent
            is_apart = sum(own in each.variables for each in (inside, *source.indices)) == 1
            if is_through and is_apart and outside is const(0, "float32") and padding.body.buffers == {source.buffer}:
                return site._replace(padding=padding, source=source)
    return site


def _sites(flow: Flow) -> dict[Buffer, Site]:
    producers = {formula.buffer: formula for formula in flow.formulas}
    return {buffer: site for buffer, formula in producers.items() if (site := _site(flow, formula, producers))}


def add_probes(flow: Flow) -> list[Probe]:
    """Makes each site's data one more output."""
    sites = _sites(flow).values()
    flow.outputs += [site.source.buffer for site in sites]
    return [Probe(site.name, site.source.buffer.shape, site.data.indices.index(site.channel)) for site in sites]


def _to_end(items: tuple[Expr, ...], at: int, new: Expr) -> tuple[Expr, ...]:
    return (*items[:at], *items[at + 1 :], new)


def _without(indices: tuple[Expr, ...], at: int) -> tuple[Expr, ...]:
    return (*indices[:at], *indices[at + 1 :]) or (ZERO,)


def _at(buffer: Buffer, axes: tuple[Var, ...]) -> Load:
    return element(buffer, axes) if axes else load(buffer, [0])


class _Quantizer:
    """A CPU takes unsigned data, in whole words of four channels. For a GPU all is int8."""

    def __init__(self, flow: Flow, is_unsigned: bool) -> None:
        self._flow = flow
        self._group, self._shift = (4, 0) if is_unsigned else (1, 128)
        self._levels: dict[tuple[Buffer, int, Grid], Buffer] = {}
        self._marks: dict[Buffer, Buffer] = {}  # by the levels
        self.formulas: list[Formula] = []

    def _number(self, value: float, dtype: str, usual: tuple[float, float] | None) -> Load:
        """In memory, so that operators that differ only in their ranges are one operator."""
        return load(self._flow.constant(np.array([value]).astype(dtype), usual), [0])

    def _add(self, stage: str, axes: tuple[Var, ...], body: Expr, origin: Formula, *reduction: Any) -> Buffer:
        axes = axes or (Var("i", 1),)
        buffer = self._flow.buffer(stage, body.dtype, map(length_of, axes))
        self._flow.origins[buffer] = self._flow.origins[origin.buffer][:1] * (stage != "levels")
        self.formulas.append(Formula(buffer, axes, body, *reduction))
        return buffer

    def _quantized(self, source: Buffer, at: int, grid: Grid, origin: Formula) -> Buffer:
        """With the channels last."""
        if (source, at, grid) in self._levels:
            return self._levels[source, at, grid]
        flow, axes, count = self._flow, list(axes_of(source)), source.shape[at]
        axes[at] = channel = Var("c", count + -count % self._group)
        factors = flow.constant((1 / grid.step / np.array(grid.stretches)).astype(np.float32), (20, 60))
        scaled = make("mul", element(source, axes), element(factors, [channel]))
        level = make("add", scaled, self._number(grid.zero + 0.5, "float32", (100, 150)))
        level = make("min", make("max", level, const(1, "float32")), const(255, "float32"))
        is_finite = make("lt", make("abs", element(source, axes)), const(math.inf, "float32"))
        level = cast(select(is_finite, level, const(0, "float32")), "int32")
        level = cast(make("sub", level, const(128, "int32")), "int8") if self._shift else cast(level, "uint8")
        body = select(below(channel, count), level, const(1, level.dtype))
        levels = self._add("levels", (*(places := (*axes[:at], *axes[at + 1 :])), channel), body, origin)
        least = self._add("least", places, element(levels, (*places, channel)), origin, "min", (channel,))
        is_lowest = make("eq", cast(_at(least, places), "int32"), const(-self._shift, "int32"))
        marks = self._add("marks", places, select(is_lowest, _NAN, _NONE), origin)
        self._marks[levels] = marks
        return self._levels.setdefault((source, at, grid), levels)

    def _data(self, formula: Formula, site: Site, grid: Grid, channel: Var) -> Load:
        at, position = site.data.indices.index(site.channel), channel if channel.extent > 1 else ZERO
        levels = self._quantized(site.source.buffer, at, grid, formula)
        if padding := site.padding:
            own = Var(padding.axes[at].name, channel.extent)
            inside = load(levels, _to_end(site.source.indices, at, own if own.extent > 1 else ZERO))
            zero = self._number(grid.zero - self._shift, levels.dtype, None)
            body = select(padding.body.children[0], inside, zero)
            levels = self._add("padded", (*padding.axes[:at], *padding.axes[at + 1 :], own), body, formula)
        return load(levels, _to_end(site.data.indices, at, position))

    def _spoilt(self, formula: Formula, site: Site, grid: Grid, window: list[Var]) -> Expr:
        """NaN for each sum that meets data that is not finite, and 0 for the others."""
        at = site.data.indices.index(site.channel)
        marks = self._marks[self._quantized(site.source.buffer, at, grid, formula)]
        if padding := site.padding:
            body = select(padding.body.children[0], load(marks, _without(site.source.indices, at)), _NONE)
            marks = self._add("padded", (*padding.axes[:at], *padding.axes[at + 1 :]), body, formula)
        read = load(marks, _without(site.data.indices, at))
        if not (taps := tuple(axis for axis in window if axis in read.variables)):
            return read
        places = tuple(axis for axis in formula.axes if axis in read.variables)
        return _at(self._add("spoilt", places, read, formula, "add", taps), places)

    def add(self, formula: Formula, site: Site, grid: Grid) -> None:
        flow, own = self._flow, [axis for axis in formula.axes if axis in site.weights.variables]
        window = [axis for axis in moving(formula.reduce_axes) if axis is not site.channel]
        values = along(flow, site.weights, [*own, *window, site.channel]) * np.array(grid.stretches, np.float32)
        depth = tuple(range(len(own), values.ndim))
        steps = np.maximum(np.abs(values).max(depth, keepdims=True) / 127, np.float32(1e-30))
        levels = np.rint(values / steps).astype(np.int8)
        offsets = levels.sum(depth, np.int32) * np.int32(self._shift - grid.zero)
        levels = np.pad(levels, [*[(0, 0)] * (levels.ndim - 1), (0, -site.channel.extent % self._group)])
        channel = Var(site.channel.name, levels.shape[-1])
        data, axes = self._data(formula, site, grid, channel), [*own, *window, channel]
        body = make("mul", cast(data, "int32"), cast(element(flow.constant(levels, (-127, 127)), axes), "int32"))
        total = flow.buffer("total", "int32", formula.buffer.actual_shape)
        flow.origins[total] = list(flow.origins[formula.buffer])
        spoilt = self._spoilt(formula, site, grid, window)
        self.formulas.append(Formula(total, formula.axes, body, "add", (*window, channel)))
        exact = make("add", element(total, formula.axes), element(flow.constant(offsets, (-999, 999)), own))
        usual = 1e-4 / math.sqrt(volume(formula.reduce_axes))  # random data then gives results of about 1
        scale = element(flow.constant(steps.squeeze(depth) * np.float32(grid.step), (usual / 2, usual)), own)
        result = make("add", make("mul", cast(exact, "float32"), scale), spoilt)
        self.formulas.append(Formula(formula.buffer, formula.axes, result))


def quantize(flow: Flow, grids: Mapping[str, Grid], is_unsigned: bool) -> None:
    """`grids` is by the name of a site."""
    sites, quantizer = _sites(flow), _Quantizer(flow, is_unsigned)
    for formula in flow.formulas:
        if (site := sites.get(formula.buffer)) and site.name in grids:
            quantizer.add(formula, site, grids[site.name])
        else:
            quantizer.formulas.append(formula)
    flow.formulas = quantizer.formulas
    flow.prune()

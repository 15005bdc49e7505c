"""Resize. Positions are exact fractions of indices, so every target picks the same neighbours."""

import math
from collections.abc import Mapping
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

import kernelgen as kg
from kernelgen.compute.value import Value
from kernelgen.expr.dtypes import FLOATS, INTEGERS, integer_range
from kernelgen.graph.dims import Ratio, divisor, is_fixed, most, require
from kernelgen.graph.nodes import ModelError
from kernelgen.onnx.calls import NodeCall, Rule
from kernelgen.onnx.operands import Operand, checked_axes, mapped, replaced
from kernelgen.onnx.operators.numerics import clamped

_NONE, _HALF, _ONE = Ratio(0), Ratio(1, 2), Ratio(1)


class _Line(NamedTuple):
    """The place in the input of the output's index i is `slope * i + offset`."""

    slope: Ratio
    offset: Ratio

    def at(self, index: Any, count: int) -> tuple[Any, int]:
        """As a numerator and a denominator."""
        apart = Ratio.of(self.slope.denominator, self.offset.denominator)
        unit = divisor(self.slope.denominator * apart.denominator)
        slope, offset = self.slope.numerator * apart.denominator, self.offset.numerator * apart.numerator
        is_large = most(slope) * most(count) + max(most(offset), most(-offset)) + most(unit) >= 2**31
        return (kg.cast(index, "int64") if is_large else index) * slope + offset, unit


def _fraction(scale: float) -> Ratio:
    """The simplest that rounds to this float32: 0.6 means 3/5."""
    if not 0 < scale < math.inf:
        raise ModelError(f"a scale must be positive, not {scale}")
    candidates = (Fraction(scale).limit_denominator(10**digits) for digits in range(7))
    found = next((each for each in candidates if np.float32(float(each)) == np.float32(scale)), Fraction(scale))
    return Ratio(found.numerator, found.denominator)


def _scaled(size: int, scale: float) -> int:
    """Rounded down, after the product has been rounded to float32."""
    if is_fixed(size):
        return int(np.float32(scale) * np.float32(size))
    ratio, every = _fraction(scale), np.arange(most(size) + 1)
    if (np.floor(np.float32(scale) * every.astype(np.float32)) != every * ratio.numerator // ratio.denominator).any():
        raise ModelError(f"the scale {scale} rounds unevenly, so the size {size} must be fixed with --dim")
    return (ratio * Ratio(size)).floor()


def _targets(call: NodeCall) -> dict[int, tuple[Ratio, int]]:
    """The scale and the new size of each axis."""
    x, policy = call[0], call.attribute("keep_aspect_ratio_policy", "stretch")
    axes = checked_axes(call.attribute("axes") or range(x.rank), x.rank)
    is_old = call.node.op == "Upsample" or call.is_before(11)
    scales, sizes = call.numbers(1 if is_old else 2, "scales") or [], call.integers(3) or []
    if {len(scales), len(sizes)} != {0, len(axes)} or not all(old := [x.shape[axis] for axis in axes]):
        raise ModelError(f"the scales {scales} and the sizes {sizes} do not suit the shape {list(x.shape)}")
    ratios = list(map(_fraction, scales) if scales else map(Ratio.of, sizes, old))
    if scales:
        sizes = list(map(_scaled, old, scales))
    elif policy != "stretch":
        ratios = [min(ratios) if policy == "not_larger" else max(ratios)] * len(axes)
        sizes = [(ratios[0] * Ratio(size) + _HALF).floor() for size in old]
    return dict(zip(axes, zip(ratios, sizes, strict=True), strict=True))


def _line(mode: str, scale: Ratio, old: int, new: int) -> _Line:
    if mode in ("pytorch_half_pixel", "align_corners") and new == 1:
        return _Line(_NONE, _NONE)
    if mode == "pytorch_half_pixel" and not is_fixed(new):
        require(new > 1)
    if mode == "align_corners":
        return _Line(Ratio.of(old - 1, divisor(new - 1)), _NONE)
    centre = _HALF / scale
    offsets = {
        "asymmetric": _NONE,
        "tf_half_pixel_for_nn": centre,
        "half_pixel_symmetric": (Ratio(old) - Ratio(new) / scale) * _HALF + centre - _HALF,
    }
    return _Line(_ONE / scale, offsets.get(mode, centre - _HALF))


def _nearest(x: Operand, axis: int, size: int, line: _Line, rounding: str) -> Operand:
    shift = {"round_prefer_floor": _NONE - _HALF, "round_prefer_ceil": _HALF}.get(rounding, _NONE)

    def element(*at: Any) -> Value:
        numerator, unit = line._replace(offset=line.offset + shift).at(at[axis], size)
        place = (numerator + unit - 1 if rounding in ("ceil", "round_prefer_floor") else numerator) // unit
        return x[replaced(at, axis, clamped(place, 0, x.shape[axis] - 1))]

    return Operand(replaced(x.shape, axis, size), x.dtype, element)


def _linear(x: Operand, axis: int, size: int, line: _Line) -> Operand:
    def element(*at: Any) -> Value:
        numerator, unit = line.at(at[axis], size)
        left, right = (x[replaced(at, axis, clamped(numerator // unit + k, 0, x.shape[axis] - 1))] for k in (0, 1))
        share = kg.cast(numerator % unit, x.dtype) / unit
        return left * (1 - share) + right * share

    return Operand(replaced(x.shape, axis, size), x.dtype, element)


def _cubic(x: Operand, axis: int, size: int, line: _Line, a: float, excludes_outside: bool) -> Operand:
    def weight(i: Any, tap: int) -> Value:
        numerator, unit = line.at(i, size)
        t = kg.abs(kg.cast(numerator % unit, x.dtype) / unit - tap)
        value = ((a + 2) * t - (a + 3)) * t * t + 1 if tap in (0, 1) else (((t - 5) * t + 8) * t - 4) * a
        place = numerator // unit + tap
        return kg.where((place >= 0) & (place < x.shape[axis]), value, 0) if excludes_outside else value

    def element(*at: Any) -> Any:
        (numerator, unit), taps = line.at(at[axis], size), range(-1, 3)
        places = [clamped(numerator // unit + tap, 0, x.shape[axis] - 1) for tap in taps]
        weights = [weight(at[axis], tap) for tap in taps]
        total = sum(x[replaced(at, axis, place)] * its for place, its in zip(places, weights, strict=True))
        return total / sum(weights) if excludes_outside else total

    return Operand(replaced(x.shape, axis, size), x.dtype, element)


def _resize(call: NodeCall) -> Operand:
    x, method = call[0], call.attribute("mode", "nearest")
    is_old = call.node.op == "Upsample" or call.is_before(11)
    mode = call.attribute("coordinate_transformation_mode", "asymmetric" if is_old else "half_pixel")
    y = source = (x.wide() if x.dtype in FLOATS else x.cast("float64")) if method != "nearest" else x
    for axis, (scale, size) in _targets(call).items():
        if scale == _ONE and size == x.shape[axis]:
            continue
        line = _line(mode, scale if scale.numerator else _ONE, x.shape[axis], size)
        if method == "cubic":
            shape = call.attribute("cubic_coeff_a", -0.75), call.attribute("exclude_outside", 0)
            y = _cubic(y if y is source else y.stored("partly"), axis, size, line, *shape)
        elif method == "linear":
            y = _linear(y if y is source else y.stored("partly"), axis, size, line)
        else:
            default = "round_prefer_floor" if not is_old else "ceil" if scale < _ONE else "floor"
            y = _nearest(y, axis, size, line, call.attribute("nearest_mode", default))
    if method == "cubic" and x.dtype in INTEGERS:  # it overshoots
        y = mapped(lambda value: clamped(kg.round(value), *integer_range(x.dtype)), y)
    return y.cast(x.dtype)


_CHOICES = {
    "mode": ("nearest", "linear", "cubic"),
    "antialias": (0,),
    "nearest_mode": ("round_prefer_floor", "round_prefer_ceil", "floor", "ceil"),
    "keep_aspect_ratio_policy": ("stretch", "not_larger", "not_smaller"),
    "coordinate_transformation_mode": (
        "half_pixel",
        "half_pixel_symmetric",
        "pytorch_half_pixel",
        "tf_half_pixel_for_nn",
        "align_corners",
        "asymmetric",
    ),
}
RULES: Mapping[str, Rule] = {
    "Resize": Rule(_resize, constant=(1, 2, 3), choices=_CHOICES),
    "Upsample": Rule(_resize, constant=(1,), choices=_CHOICES),
}

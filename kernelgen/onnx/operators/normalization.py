"""Softmax and the normalizations. What a row's elements share is kept in at least float32."""

import operator
from collections.abc import Mapping, Sequence
from typing import Any

import kernelgen as kg
from kernelgen.compute.value import Value
from kernelgen.graph.nodes import ModelError
from kernelgen.onnx.calls import NodeCall, Rule
from kernelgen.onnx.operands import Operand, fitted, mapped, over, padded, reduced, reshaped, unsqueezed
from kernelgen.onnx.operators.numerics import log1p
from kernelgen.onnx.operators.reductions import mean, sum_of_squares


def _shared(x: Operand, axes: Sequence[int], name: str) -> Operand:
    """A reduction as a stage, which broadcasts over the axes that it dropped."""
    return unsqueezed(x.stored(name), axes)


def _softmax(call: NodeCall) -> Operand:
    x, is_old = call[0].wide(), call.is_before(13)
    axis = x.axis(call.attribute("axis", 1 if is_old else -1))
    axes = range(axis, x.rank if is_old else axis + 1)
    shifted = mapped(operator.sub, x, _shared(reduced("max", x, axes), axes, "top"))
    if call.node.op == "LogSoftmax":
        # The largest terms, which are 1, are counted apart: adding small ones to them would round those off.
        small = reduced("add", mapped(lambda value: kg.where(value == 0, 0, kg.exp(value)), shifted), axes)
        ones = reduced("add", mapped(lambda value: value == 0, shifted), axes)
        offset = _shared(mapped(lambda small, ones: log1p(small + (ones - 1)), small, ones), axes, "offset")
        return mapped(operator.sub, shifted, offset, dtype=call[0].dtype)
    power = mapped(kg.exp, shifted).stored("power")
    scale = _shared(mapped(lambda total: 1 / total, reduced("add", power, axes)), axes, "scale")
    return mapped(operator.mul, power, scale, dtype=call[0].dtype)


def _inverse_root(x: Operand, axes: Sequence[int], epsilon: float) -> Operand:
    squares = mean(mapped(lambda value: value * value, x), axes)
    return _shared(mapped(lambda value: 1 / kg.sqrt(value + epsilon), squares), axes, "scale")


def _standardized(call: NodeCall, x: Operand, axes: Sequence[int]) -> tuple[Operand, Operand, Operand]:
    """With the mean and the inverse deviation."""
    centre = _shared(mean(x, axes), axes, "mean")
    centred = mapped(operator.sub, x.wide(), centre).stored("centred")
    scale = _inverse_root(centred, axes, call.attribute("epsilon", 1e-5))
    return mapped(operator.mul, centred, scale), centre, scale


def _affine(y: Operand, gain: Operand, bias: Operand | None) -> Operand:
    y = mapped(operator.mul, y, fitted(gain, y.shape).cast(y.dtype))
    return y if bias is None else mapped(operator.add, y, fitted(bias, y.shape).cast(y.dtype))


def _per_channel(x: Operand, values: Operand) -> Operand:
    if x.rank < 2 or values.shape != x.shape[1:2]:
        raise ModelError(f"the shape {list(values.shape)} is not one value for each channel of {list(x.shape)}")
    return unsqueezed(values, range(1, x.rank - 1))


def _last_axes(call: NodeCall) -> range:
    return range(call[0].axis(call.attribute("axis", -1)), call[0].rank)


def _layer_norm(call: NodeCall) -> list[Operand]:
    y, centre, scale = _standardized(call, call[0], _last_axes(call))
    return [_affine(y, call[1], call.optional(2)).cast(call[0].dtype), centre.cast("float32"), scale.cast("float32")]


def _rms_norm(call: NodeCall) -> Operand:
    x = call[0].wide()
    y = mapped(operator.mul, x, _inverse_root(x, _last_axes(call), call.attribute("epsilon", 1e-5)))
    return _affine(y, call[1], None).cast(call[1].dtype)


def _instance_norm(call: NodeCall) -> Operand:
    x = call[0]
    y, _, _ = _standardized(call, x, range(2, x.rank))
    return _affine(y, _per_channel(x, call[1]), _per_channel(x, call[2])).cast(x.dtype)


def _group_norm(call: NodeCall) -> Operand:
    x, groups = call[0], call.attribute("num_groups")
    if x.rank < 2 or groups < 1 or x.shape[1] % groups:
        raise ModelError(f"the channels of the shape {list(x.shape)} do not make {groups} groups")
    grouped = reshaped(x, (x.shape[0], groups, x.shape[1] // groups, *x.shape[2:]))
    y, _, _ = _standardized(call, grouped, range(2, grouped.rank))
    # Before opset 21, a group had one gain and one bias.
    if call.is_before(21):
        return reshaped(_affine(y, _per_channel(y, call[1]), _per_channel(y, call[2])), x.shape).cast(x.dtype)
    return _affine(reshaped(y, x.shape), _per_channel(x, call[1]), _per_channel(x, call[2])).cast(x.dtype)


def _batch_norm(call: NodeCall) -> Operand:
    x, epsilon = call[0].wide(), call.attribute("epsilon", 1e-5)
    x = x if x.rank > 1 else reshaped(x, (x.size, 1))
    gain, bias, centre, variance = (call[position].cast(x.dtype) for position in range(1, 5))
    scale = mapped(lambda gain, variance: gain / kg.sqrt(variance + epsilon), gain, variance).stored("scale")
    y = _affine(mapped(operator.sub, x, _per_channel(x, centre)), _per_channel(x, scale), _per_channel(x, bias))
    return reshaped(y, call[0].shape).cast(call[0].dtype)


def _lp_norm(call: NodeCall) -> Operand:
    x, axes = call[0].wide(), [call[0].axis(call.attribute("axis", -1))]
    is_sum = call.attribute("p", 2) == 1
    norm = reduced("add", mapped(kg.abs, x), axes) if is_sum else mapped(kg.sqrt, sum_of_squares(x, axes))
    y = mapped(lambda value, norm: kg.where(norm == 0, 0, value / norm), x, _shared(norm, axes, "norm"))
    return y.cast(call[0].dtype)


def _lrn(call: NodeCall) -> Operand:
    x, size = call[0].wide(), call.attribute("size")
    if x.rank < 2 or size < 1:
        raise ModelError(f"a `size` of {size} does not suit the shape {list(x.shape)}")
    alpha, beta, bias = call.attribute("alpha", 1e-4), call.attribute("beta", 0.75), call.attribute("bias", 1.0)
    pads = [((size - 1) // 2, size // 2), *[(0, 0)] * (x.rank - 2)]
    squares = padded(mapped(lambda value: value * value, x), pads, 0).stored("squares")

    def element(n: Any, c: Any, *at: Any) -> Value:
        total = over("add", [size], lambda k: squares[(n, c + k, *at)], x.dtype)
        return x[(n, c, *at)] * kg.exp(-beta * kg.log(bias + alpha / size * total))

    return Operand(x.shape, call[0].dtype, element)


RULES: Mapping[str, Rule] = {
    "Softmax": Rule(_softmax),
    "LogSoftmax": Rule(_softmax),
    "BatchNormalization": Rule(_batch_norm, choices={"training_mode": (0,), "spatial": (1,)}, outputs=1),
    "InstanceNormalization": Rule(_instance_norm),
    "GroupNormalization": Rule(_group_norm),
    "LayerNormalization": Rule(_layer_norm, choices={"stash_type": (1,)}),
    "RMSNormalization": Rule(_rms_norm),
    "LpNormalization": Rule(_lp_norm, choices={"p": (1, 2)}),
    "LRN": Rule(_lrn),
}

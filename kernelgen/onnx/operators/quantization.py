"""Quantized operators. Each is its float or integer counterpart, between the steps out of and into levels.

`kernelgen.graph.quantized_products` finds the products among them, and puts them on integer kernels.
"""

import dataclasses
import operator
from collections.abc import Mapping, Sequence
from typing import Any

import kernelgen as kg
from kernelgen.compute.value import Value
from kernelgen.expr.dtypes import FLOATS, INTEGERS, integer_range
from kernelgen.graph.nodes import ModelError
from kernelgen.onnx.calls import RUNTIME, NodeCall, Rule, runtime_rule
from kernelgen.onnx.operands import (
    Operand,
    biased,
    fitted,
    mapped,
    reduced,
    replaced,
    transposed,
)
from kernelgen.onnx.operators import elementwise, normalization, shapes, windows
from kernelgen.onnx.operators.products import matmul
from kernelgen.onnx.weights import DTYPES

_LEVELS = ("int8", "uint8", "int16", "uint16")


def _spread(values: Operand, x: Operand, axis: int, block: int = 0) -> Operand:
    """Scales or zero points, for each element of `x`. There is one for all, for each place along the axis, or block."""
    if values.size == 1:
        return Operand(x.shape, values.dtype, lambda *_: values[(0,) * values.rank])
    axis = x.axis(axis)
    if block > 0 and values.shape == replaced(x.shape, axis, -(-x.shape[axis] // block)):
        return Operand(x.shape, values.dtype, lambda *at: values[replaced(at, axis, at[axis] // block)])
    if block or values.shape != x.shape[axis : axis + 1]:
        raise ModelError(
            f"scales or zero points of the shape {list(values.shape)} do not suit the axis {axis} of {list(x.shape)}"
            + f" in blocks of {block}" * bool(block)
        )
    return Operand(x.shape, values.dtype, lambda *at: values[at[axis]])


def _centred(x: Operand, zero: Operand | None, axis: int = 1, block: int = 0, dtype: str = "int32") -> Operand:
    if x.dtype not in INTEGERS:
        raise ModelError(f"it takes quantized integers, not {x.dtype}")
    if zero is None:
        return x.cast(dtype)
    is_broadcast = zero.rank > 1 and not block and zero.size != 1
    its = fitted(zero, x.shape) if is_broadcast else _spread(zero, x, axis, block)
    return mapped(operator.sub, x.cast(dtype), its.cast(dtype))


def dequantized(x: Operand, scale: Operand, zero: Operand | None, axis: int = 1, block: int = 0) -> Operand:
    """In float32."""
    centred = _centred(x, zero, axis, block, "float32")
    return mapped(operator.mul, centred, _spread(scale, x, axis, block).cast("float32"))


def _level(steps: Value, zero: Any, dtype: str) -> Value:
    """A NaN gives the least."""
    least, most = integer_range(dtype)
    level = kg.round(steps) + zero
    return kg.cast(kg.where(level > least, kg.where(level < most, level, most), least), dtype)


def _quantized(
    x: Operand, scale: Operand, zero: Operand | None, dtype: str, axis: int = 1, block: int = 0, precision: str = ""
) -> Operand:
    """`dtype` is for when there is no zero point."""
    if (dtype := zero.dtype if zero else dtype) not in _LEVELS:
        raise ModelError(f"it can quantize to {', '.join(_LEVELS)}, not to {dtype}")
    precision = precision or "float32"
    steps = mapped(operator.truediv, x.cast(precision), _spread(scale, x, axis, block).cast(precision)).cast("float32")
    if zero is None:
        return mapped(lambda steps: _level(steps, 0, dtype), steps, dtype=dtype)
    zeros = _spread(zero, x, axis, block).cast("float32")
    return mapped(lambda steps, zero: _level(steps, zero, dtype), steps, zeros, dtype=dtype)


def _granularity(call: NodeCall) -> tuple[int, int]:
    return call.attribute("axis", 1), call.attribute("block_size", 0)


def _quantize(call: NodeCall) -> Operand:
    dtype, precision = (DTYPES.get(call.attribute(name, 0), "") for name in ("output_dtype", "precision"))
    return _quantized(call[0], call[1], call.optional(2), dtype or "uint8", *_granularity(call), precision)


def _dequantize(call: NodeCall) -> Operand:
    y = dequantized(call[0], call[1], call.optional(2), *_granularity(call))
    return y.cast(DTYPES.get(call.attribute("output_dtype", 0), call[1].dtype))


def _dynamic(x: Operand) -> list[Operand]:
    """The levels, the scale and the zero point."""
    low = mapped(lambda low: kg.minimum(low, 0), reduced("min", x, range(x.rank))).stored("low")
    high = mapped(lambda high: kg.maximum(high, 0), reduced("max", x, range(x.rank))).stored("high")
    scale = mapped(lambda low, high: kg.where(low == high, 1, (high - low) / 255), low, high).stored("scale")
    zero = mapped(lambda low, scale: _level(-low / scale, 0, "uint8"), low, scale, dtype="uint8").stored("zero")
    return [_quantized(x, scale, zero, "uint8"), scale, zero]


def _integer_product(a: Operand, a_zero: Operand | None, b: Operand, b_zero: Operand | None) -> Operand:
    return matmul(_centred(a, a_zero, -2), _centred(b, b_zero, -1))


def _rescaled(total: Operand, scales: Sequence[tuple[Operand, int]]) -> Operand:
    """Each scale comes with its axis."""
    every = [fitted(its, total.shape) if its.rank > 1 else _spread(its, total, axis) for its, axis in scales]
    factor = mapped(operator.mul, *(its.cast("float32") for its in every))
    return mapped(operator.mul, total.stored("total").cast("float32"), factor)


def _linear_matmul(call: NodeCall) -> Operand:
    y = _rescaled(_integer_product(call[0], call[2], call[3], call[5]), [(call[1], -2), (call[4], -1)])
    return _quantized(y, call[6], call[7], "", -2)


def _integer_conv(call: NodeCall, positions: Sequence[int], bias: Operand | None) -> Operand:
    x, x_zero, w, w_zero = positions
    if (zero := call.optional(x_zero)) and zero.size != 1:
        raise ModelError(f"its data must have one zero point, not {list(zero.shape)}")
    operands = [_centred(call[x], zero), _centred(call[w], call.optional(w_zero), 0), bias]
    return windows.RULES["Conv"].first(call.as_call_of("Conv", operands))


def _linear_conv(call: NodeCall) -> Operand:
    y = _rescaled(_integer_conv(call, (0, 2, 3, 5), call.optional(8)), [(call[1], 1), (call[4], 1)])
    return _quantized(y, call[6], call[7], "")


def _in_floats(rules: Mapping[str, Rule], op: str, count: int, first: int = 0, /, **attributes: type) -> Rule:
    """After `first` plain inputs come `count` with a scale and a zero point each, and then those two for the result."""
    end = first + 3 * count

    def define(call: NodeCall) -> Operand:
        real = [dequantized(call[at], call[at + 1], call.optional(at + 2)) for at in range(first, end, 3)]
        y = rules[op].first(call.as_call_of(op, [*call.operands[:first], *real], call.attribute("opset", 0)))
        return _quantized(y, call[end], call.optional(end + 1), call[first].dtype)

    choices = {**rules[op].choices, "channels_last": (0,)}
    return Rule(define, choices=choices, domain=RUNTIME, inputs=range(end + 2), attributes=attributes)


def _concat(call: NodeCall) -> Operand:
    real = [dequantized(call[at], call[at + 1], call[at + 2]) for at in range(2, len(call.operands), 3)]
    return _quantized(shapes.joined(real, call[2].axis(call.needed("axis"))), call[0], call[1], "")


def _gemm(call: NodeCall) -> Operand:
    if (call[0].rank, call[3].rank) != (2, 2):
        raise ModelError(f"it multiplies matrices, not the shapes {list(call[0].shape)} and {list(call[3].shape)}")
    a, b = (
        transposed(call[at], [1, 0]) if call.attribute(key) else call[at] for at, key in ((0, "transA"), (3, "transB"))
    )
    total = biased(_integer_product(a, call[2], b, call[5]), call.optional(6))
    y = _rescaled(total, [(mapped(lambda scale: scale * call.attribute("alpha", 1.0), call[1]), 0), (call[4], 1)])
    return y if call.optional(7) is None else _quantized(y, call[7], call.optional(8), call[0].dtype)


def _product_to_float(call: NodeCall) -> Operand:
    total = _integer_product(call[0], call.optional(4), call[1], call.optional(5))
    return biased(_rescaled(total, [(call[2], -1), (call[3], -1)]), call.optional(6)).cast(call[2].dtype)


def _dynamic_matmul(call: NodeCall) -> Operand:
    levels, scale, zero = _dynamic(call[0])
    total = _integer_product(levels.stored("levels"), zero, call[1], call.optional(3))
    return biased(_rescaled(total, [(scale, 0), (call[2], -1)]), call.optional(4))


_TO_LEVELS = {"output_dtype": (0, *(code for code, name in DTYPES.items() if name in _LEVELS))}
_REAL = (0, *(code for code, name in DTYPES.items() if name in FLOATS))
_POOL = {
    "kernel_shape": list,
    "pads": list,
    "strides": list,
    "auto_pad": str,
    "ceil_mode": int,
    "count_include_pad": int,
}
_PADDINGS = windows.RULES["Conv"].choices
RULES: Mapping[str, Rule] = {
    "QuantizeLinear": Rule(_quantize, choices={**_TO_LEVELS, "precision": _REAL}),
    "DequantizeLinear": Rule(_dequantize, choices={"output_dtype": _REAL}, keeps_weights=True),
    "DynamicQuantizeLinear": Rule(lambda call: _dynamic(call[0])),
    "MatMulInteger": Rule(lambda call: _integer_product(call[0], call.optional(2), call[1], call.optional(3))),
    "ConvInteger": Rule(lambda call: _integer_conv(call, (0, 2, 1, 3), None), choices=_PADDINGS),
    "QLinearMatMul": Rule(_linear_matmul),
    "QLinearConv": Rule(_linear_conv, choices=_PADDINGS),
    f"{RUNTIME}.QuantizeLinear": runtime_rule(_quantize, 3, axis=int),
    f"{RUNTIME}.DequantizeLinear": dataclasses.replace(runtime_rule(_dequantize, 3, axis=int), keeps_weights=True),
    f"{RUNTIME}.QGemm": runtime_rule(_gemm, 9, alpha=float, transA=int, transB=int),
    f"{RUNTIME}.MatMulIntegerToFloat": runtime_rule(_product_to_float, 7),
    f"{RUNTIME}.DynamicQuantizeMatMul": runtime_rule(_dynamic_matmul, 5),
    f"{RUNTIME}.QLinearAdd": _in_floats(elementwise.RULES, "Add", 2),
    f"{RUNTIME}.QLinearMul": _in_floats(elementwise.RULES, "Mul", 2),
    f"{RUNTIME}.QLinearSigmoid": _in_floats(elementwise.RULES, "Sigmoid", 1),
    f"{RUNTIME}.QLinearLeakyRelu": _in_floats(elementwise.RULES, "LeakyRelu", 1, alpha=float),
    f"{RUNTIME}.QLinearWhere": _in_floats(elementwise.RULES, "Where", 2, 1),
    f"{RUNTIME}.QLinearSoftmax": _in_floats(normalization.RULES, "Softmax", 1, axis=int, opset=int),
    f"{RUNTIME}.QLinearGlobalAveragePool": _in_floats(windows.RULES, "GlobalAveragePool", 1, channels_last=int),
    f"{RUNTIME}.QLinearAveragePool": _in_floats(windows.RULES, "AveragePool", 1, channels_last=int, **_POOL),
    f"{RUNTIME}.QLinearConcat": Rule(_concat, domain=RUNTIME, attributes={"axis": int}),
}

"""Arithmetic, comparisons, logic and activations."""

import functools
import math
import operator
from collections.abc import Callable, Mapping
from typing import Any

import kernelgen as kg
from kernelgen.compute.value import Value
from kernelgen.expr.dtypes import BOOL, FLOATS
from kernelgen.graph.nodes import ModelError
from kernelgen.onnx.calls import NodeCall, Rule
from kernelgen.onnx.operands import Operand, fitted, mapped
from kernelgen.onnx.operators import numerics
from kernelgen.onnx.weights import DTYPES


def _plain(function: Callable[..., Any], dtype: str = "", **defaults: Any) -> Rule:
    """`function` takes an element of each input, and the attributes that have defaults here."""

    def define(call: NodeCall) -> Operand:
        given = {name: call.attribute(name, default) for name, default in defaults.items()}
        return mapped(functools.partial(function, **given), *call.every(), dtype=dtype)

    return Rule(define)


def _chained(function: Callable[[Value, Value], Value]) -> Callable[..., Value]:
    return lambda *values: functools.reduce(function, values)


def _erf(x: Value) -> Value:
    return kg.erf(x if x.dtype in FLOATS else kg.cast(x, "float64"))


def gelu(x: Value, approximate: str) -> Value:
    if approximate == "tanh":
        return 0.5 * x * (1 + kg.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))
    return 0.5 * x * (1 + kg.erf(x * math.sqrt(0.5)))


def _swish(x: Value, alpha: float) -> Value:
    return x * numerics.sigmoid(x if alpha == 1 else x * alpha)


def _elu(x: Value, alpha: float, gamma: float = 1) -> Value:
    y = kg.where(x < 0, alpha * numerics.expm1(x), x)
    return y if gamma == 1 else gamma * y


def _celu(x: Value, alpha: float) -> Value:
    below = numerics.expm1(x / alpha) if alpha > 0 else kg.exp(x / alpha) - 1
    return kg.where(x < 0, alpha * below, x)


def _is_inf(x: Value, detect_negative: int, detect_positive: int) -> Value:
    return kg.any((x == -math.inf) & bool(detect_negative), (x == math.inf) & bool(detect_positive))


def _mod(a: Value, b: Value, fmod: int) -> Value:
    return numerics.truncated_remainder(a, b) if fmod else numerics.floored_remainder(a, b)


def _shrink(x: Value, bias: float, lambd: float) -> Value:
    x = x if x.dtype in FLOATS else kg.cast(x, "float64")
    return kg.where(x < -lambd, x + bias, kg.where(x > lambd, x - bias, 0))


def _pow(call: NodeCall) -> Operand:
    if call[1].size == 1 and call.constant(1) is not None:
        return mapped(lambda x, _: numerics.constant_power(x, call.scalar(1)), call[0], call[1])
    return mapped(numerics.power, call[0], call[1])


def _clip(call: NodeCall) -> Operand:
    low, high = call.scalar(1, call.attribute("min")), call.scalar(2, call.attribute("max"))

    def clipped(x: Value) -> Value:
        x = x if low is None else kg.maximum(x, low)
        return x if high is None else kg.minimum(x, high)

    return mapped(clipped, call[0])


def _prelu(call: NodeCall) -> Operand:
    return mapped(lambda x, slope: kg.where(x < 0, x * slope, x), call[0], fitted(call[1], call[0].shape))


def _dropout(call: NodeCall) -> list[Operand]:
    if any(call.numbers(2) or ()):
        raise ModelError("it is in training mode; export the model for inference")
    x = call[0]
    return [x, Operand(x.shape, x.dtype if call.is_before(10) else BOOL, lambda *_: 1)]


_GELUS = {"approximate": ("none", "tanh")}
RULES: Mapping[str, Rule] = {
    "Add": _plain(operator.add),
    "Sub": _plain(operator.sub),
    "Mul": _plain(operator.mul),
    "Div": _plain(numerics.quotient),
    "Mod": _plain(_mod, fmod=0),
    "Pow": Rule(_pow),
    "Min": _plain(_chained(kg.minimum)),
    "Max": _plain(_chained(kg.maximum)),
    "Sum": _plain(_chained(operator.add)),
    "Mean": _plain(lambda *values: _chained(operator.add)(*values) / len(values)),
    "Neg": _plain(operator.neg),
    "Abs": _plain(kg.abs),
    "Sign": _plain(numerics.sign),
    "Reciprocal": _plain(lambda x: 1 / x),
    "Sqrt": _plain(kg.sqrt),
    "Exp": _plain(kg.exp),
    "Log": _plain(kg.log),
    "Floor": _plain(kg.floor),
    "Ceil": _plain(kg.ceil),
    "Round": _plain(kg.round),
    "Clip": Rule(_clip),
    "Equal": _plain(operator.eq, BOOL),
    "Less": _plain(operator.lt, BOOL),
    "LessOrEqual": _plain(operator.le, BOOL),
    "Greater": _plain(operator.gt, BOOL),
    "GreaterOrEqual": _plain(operator.ge, BOOL),
    "And": _plain(operator.and_),
    "Or": _plain(operator.or_),
    "Xor": _plain(operator.ne),
    "Not": _plain(operator.invert),
    "BitwiseAnd": _plain(operator.and_),
    "BitwiseOr": _plain(operator.or_),
    "BitwiseXor": _plain(operator.xor),
    "BitwiseNot": _plain(operator.invert),
    "BitShift": Rule(
        _plain(lambda x, count, direction: x << count if direction == "LEFT" else x >> count, direction="").define,
        choices={"direction": ("LEFT", "RIGHT")},
    ),
    "IsNaN": _plain(numerics.is_nan, BOOL),
    "IsInf": _plain(_is_inf, BOOL, detect_negative=1, detect_positive=1),
    "Where": Rule(lambda call: mapped(kg.where, *call.every(), dtype=call[1].dtype)),
    "Relu": _plain(lambda x: kg.maximum(x, 0)),
    "LeakyRelu": _plain(lambda x, alpha: kg.where(x < 0, x * alpha, x), alpha=0.01),
    "PRelu": Rule(_prelu),
    "ThresholdedRelu": _plain(lambda x, alpha: kg.where(x > alpha, x, 0), alpha=1.0),
    "Elu": _plain(_elu, alpha=1.0),
    "Selu": _plain(_elu, alpha=1.6732631921768188, gamma=1.0507010221481323),
    "Celu": _plain(_celu, alpha=1.0),
    "Sigmoid": _plain(numerics.sigmoid),
    "HardSigmoid": _plain(lambda x, alpha, beta: numerics.clamped(x * alpha + beta, 0, 1), alpha=0.2, beta=0.5),
    "HardSwish": _plain(lambda x: x * numerics.clamped(x * (1 / 6) + 0.5, 0, 1)),
    "Swish": _plain(_swish, alpha=1.0),
    "Tanh": _plain(kg.tanh),
    "Erf": _plain(_erf),
    "Gelu": Rule(_plain(gelu, approximate="none").define, choices=_GELUS),
    "GeGLU": Rule(
        _plain(lambda a, b, approximate: gelu(a, approximate) * b, approximate="none").define, choices=_GELUS
    ),
    "SwiGLU": _plain(lambda a, b, alpha: _swish(a, alpha) * b, alpha=1.0),
    "Softplus": _plain(numerics.softplus),
    "Softsign": _plain(lambda x: x / (1 + kg.abs(x))),
    "Mish": _plain(lambda x: x * kg.tanh(numerics.softplus(x))),
    "Shrink": _plain(_shrink, bias=0.0, lambd=0.5),
    "Cast": Rule(lambda call: call[0].cast(DTYPES[call.attribute("to")]), choices={"to": DTYPES}),
    "CastLike": Rule(lambda call: call[0].cast(call[1].dtype)),
    "Identity": Rule(lambda call: call[0]),
    "Dropout": Rule(_dropout, constant=(2,)),
}

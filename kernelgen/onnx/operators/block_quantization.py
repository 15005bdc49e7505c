"""ONNX Runtime's operators on weights of a few bits, with a scale for each block."""

import operator
from collections.abc import Mapping
from typing import Any

import kernelgen as kg
from kernelgen.compute.value import Value
from kernelgen.graph.nodes import ModelError
from kernelgen.onnx.calls import RUNTIME, NodeCall, Rule
from kernelgen.onnx.operands import Operand, biased, mapped, over, padded, reduced, reshaped, unsqueezed
from kernelgen.onnx.operators import gathers
from kernelgen.onnx.operators.quantization import dequantized

_INT8 = 4  # the `accuracy_level` that lets the data be quantized too


def _unpacked(x: Operand, bits: int, count: int) -> Operand:
    """The first `count` fields along the last axis. A byte's low bits come first."""
    each = 8 // bits
    if x.dtype != "uint8" or not x.rank or x.shape[-1] != -(-count // each):
        raise ModelError(f"{x.dtype}{list(x.shape)} does not hold rows of {count} numbers of {bits} bits")

    def element(*at: Any) -> Value:
        byte = x[(*at[:-1], at[-1] // each)]
        return byte if each == 1 else byte >> kg.cast(at[-1] % each * bits, "uint8") & 2**bits - 1

    return Operand((*x.shape[:-1], count), "uint8", element)


def _in_levels(blocks: Operand) -> Operand:
    """Rounded to int8, with a scale for each block."""
    last = [blocks.rank - 1]
    scale = mapped(lambda top: top / 127, reduced("max", mapped(kg.abs, blocks), last)).stored("scale")
    scale = unsqueezed(scale, last)
    levels = mapped(lambda x, scale: kg.round(x / kg.where(scale > 0, scale, 1)), blocks, scale, dtype="int8")
    return mapped(operator.mul, levels.stored("levels").cast("float32"), scale)


def _matmul(call: NodeCall) -> Operand:
    a, bits = call[0], call.attribute("bits", 4)
    depth, width, block = map(call.needed, ("K", "N", "block_size"))
    if block < 16 or block & (block - 1) or not a.rank or a.shape[-1] != depth or width < 1:
        raise ModelError(f"K = {depth}, N = {width} and blocks of {block} do not suit the shape {list(a.shape)}")
    count = -(-depth // block)
    levels = _unpacked(reshaped(call[1], (width, count, block * bits // 8)), bits, block)
    scales, zeros = reshaped(call[2], (width, count)), call.optional(3)
    if zeros is None:
        zeros = Operand(scales.shape, "float32", lambda *_: 2 ** (bits - 1))
    elif zeros.dtype == "uint8":
        zeros = _unpacked(reshaped(zeros, (width, -(-count * bits // 8))), bits, count)
    weights = dequantized(levels, unsqueezed(scales, [2]), reshaped(zeros, (width, count, 1)), 2, block)
    data = padded(a, [(0, -depth % block)], 0).stored("padded") if depth % block else a
    data = reshaped(data.cast("float32"), (*a.shape[:-1], count, block))
    data = _in_levels(data) if call.attribute("accuracy_level") == _INT8 else data

    def element(*at: Any) -> Any:
        return over("add", [count, block], lambda *k: data[(*at[:-1], *k)] * weights[(at[-1], *k)], "float32", "gk")

    return biased(Operand((*a.shape[:-1], width), "float32", element), call.optional(5)).cast(a.dtype)


def _gather(call: NodeCall) -> Operand:
    x, scales, zeros, bits = call[0], call[2], call.optional(3), call.attribute("bits", 4)
    axis, block = x.axis(call.attribute("quantize_axis", 1)), call.attribute("block_size", 128)
    if x.dtype == "uint8":  # ONNX's own 4-bit types have been widened to int8
        x = _unpacked(x, bits, x.shape[-1] * 8 // bits)
        middle = Operand((), "uint8", lambda: 2 ** (bits - 1))
        zeros = _unpacked(zeros, bits, scales.shape[-1]) if zeros and scales.rank else middle
    table = dequantized(x, scales, zeros, axis, block).cast(scales.dtype)
    return gathers.gathered(call, table, call.attribute("gather_axis", 0))


_BITS = {"bits": (2, 4, 8)}
RULES: Mapping[str, Rule] = {
    f"{RUNTIME}.MatMulNBits": Rule(
        _matmul,
        choices={**_BITS, "weight_prepacked": (0,)},
        domain=RUNTIME,
        inputs=(0, 1, 2, 3, 5),
        attributes=dict.fromkeys(("K", "N", "bits", "block_size", "accuracy_level", "weight_prepacked"), int),
    ),
    f"{RUNTIME}.GatherBlockQuantized": Rule(
        _gather,
        choices={**_BITS, "gather_axis": (0,)},
        domain=RUNTIME,
        indexed=gathers.RULES["Gather"].indexed,
        inputs=range(4),
        attributes=dict.fromkeys(("bits", "block_size", "gather_axis", "quantize_axis"), int),
    ),
}

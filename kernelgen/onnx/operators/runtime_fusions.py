"""The normalizations, activations and products that ONNX Runtime's optimizer fuses nodes into."""

import functools
from collections.abc import Mapping
from dataclasses import replace

from kernelgen.graph.dims import require
from kernelgen.graph.nodes import ModelError
from kernelgen.onnx.calls import RUNTIME, NodeCall, Rule, runtime_rule
from kernelgen.onnx.operands import Operand, biased, mapped, reduced, transposed
from kernelgen.onnx.operators import normalization, numerics
from kernelgen.onnx.operators.elementwise import gelu
from kernelgen.onnx.operators.gathers import rows_at, rows_of
from kernelgen.onnx.operators.products import matmul


def _normalized(call: NodeCall, op: str, x: Operand, *affine: Operand | None) -> Operand:
    given = call.as_call_of(op, [x, *affine], epsilon=call.attribute("epsilon", 1e-12))
    return normalization.RULES[op].first(given)


def _skip_norm(call: NodeCall) -> list[Operand | None]:
    is_rms = "Simplified" in call.node.op
    total = biased(biased(call[0].wide(), call[1]), call.optional(3 if is_rms else 4)).stored("total")
    if is_rms:
        y = _normalized(call, "RMSNormalization", total, call[2])
    else:
        y = _normalized(call, "LayerNormalization", total, call[2], call.optional(3))
    return [y.cast(call[0].dtype), None, None, total.cast(call[0].dtype)]


def _embed_norm(call: NodeCall) -> list[Operand]:
    ids, mask = call[0], call.optional(7)
    if ids.rank != 2:
        raise ModelError(f"its ids have the shape {list(ids.shape)}, not a row for each sample")
    if not call.optional(8) and call[3].rank and not require(ids.shape[1] <= call[3].shape[0]):
        raise ModelError(f"it has {ids.shape[1]} tokens, and embeddings for {call[3].shape[0]} positions")
    positions = call.optional(8) or Operand((1, ids.shape[1]), "int32", lambda _, i: i)
    total = biased(rows_at(call[2], ids).wide(), rows_at(call[3], positions))
    total = biased(total, call.optional(1) and rows_at(call[4], call[1])).stored("total")
    y = _normalized(call, "LayerNormalization", total, call[5], call[6])
    ones = mask and mapped(lambda flag: flag == 1, mask, dtype="int32")
    lengths = reduced("add", ones, [ones.axis(1)]) if ones else Operand(ids.shape[:1], "int32", lambda _: 0)
    return [y.cast(call[2].dtype), lengths, total.cast(call[2].dtype)]


def _gelu(approximate: str, call: NodeCall) -> Operand:
    return mapped(lambda x: gelu(x, approximate), biased(call[0], call.optional(1)))


def _quick_gelu(call: NodeCall) -> Operand:
    return mapped(lambda x: x * numerics.sigmoid(x * call.attribute("alpha", 1.702)), call[0])


def _matmul(call: NodeCall) -> Operand:
    def operand(x: Operand, name: str) -> Operand:
        order = list(range(x.rank))
        if call.attribute(f"transBatch{name}") and x.rank > 2:
            order = [*order[1:-1], 0, order[-1]]
        if call.attribute(f"trans{name}"):
            order[-2:] = order[-2:][::-1]
        return transposed(x, order)

    return mapped(lambda y: y * call.attribute("alpha", 1.0), matmul(operand(call[0], "A"), operand(call[1], "B")))


_TRANSPOSES = dict.fromkeys(("transA", "transB", "transBatchA", "transBatchB"), int)
RULES: Mapping[str, Rule] = {
    # ONNX Runtime has this one in the standard domain.
    "SimplifiedLayerNormalization": Rule(
        normalization.RULES["RMSNormalization"].define,
        outputs=1,
        inputs=range(2),
        attributes={"axis": int, "epsilon": float, "stash_type": int},
    ),
    f"{RUNTIME}.SkipLayerNormalization": runtime_rule(_skip_norm, 5, epsilon=float),
    f"{RUNTIME}.SkipSimplifiedLayerNormalization": runtime_rule(_skip_norm, 4, epsilon=float),
    f"{RUNTIME}.EmbedLayerNormalization": replace(
        runtime_rule(_embed_norm, 9, epsilon=float, mask_index_type=int),
        indexed={0: rows_of(2), 1: rows_of(4), 8: rows_of(3)},
    ),
    f"{RUNTIME}.Gelu": runtime_rule(functools.partial(_gelu, "none"), 1),
    f"{RUNTIME}.BiasGelu": runtime_rule(functools.partial(_gelu, "none"), 2),
    f"{RUNTIME}.FastGelu": runtime_rule(functools.partial(_gelu, "tanh"), 2),
    f"{RUNTIME}.QuickGelu": runtime_rule(_quick_gelu, 1, alpha=float),
    f"{RUNTIME}.FusedMatMul": runtime_rule(_matmul, 2, alpha=float, **_TRANSPOSES),
}

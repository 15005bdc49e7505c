"""The fused attention operators of ONNX Runtime's domain, as its CPU kernels compute them."""

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import kernelgen as kg
from kernelgen.compute.value import Value
from kernelgen.graph.dims import smaller
from kernelgen.graph.nodes import ModelError, Node
from kernelgen.onnx.calls import RUNTIME, NodeCall, Rule
from kernelgen.onnx.operands import Operand, Shape, biased, fitted, mapped, reshaped, typed, unsqueezed
from kernelgen.onnx.operators.attention import attended, by_head, by_position
from kernelgen.onnx.operators.gathers import rows_at, rows_of
from kernelgen.onnx.operators.numerics import clamped
from kernelgen.onnx.operators.products import matmul
from kernelgen.onnx.operators.rotary import rotated
from kernelgen.onnx.operators.shapes import joined


def _parts(x: Operand, sizes: Sequence[int]) -> list[Operand]:
    """Along the last axis."""
    if not x.rank or sum(sizes) != x.shape[-1] or len(sizes) != 3:
        raise ModelError(f"the shape {list(x.shape)} does not hold queries, keys and values of the sizes {list(sizes)}")

    def part(start: int, size: int) -> Operand:
        return Operand((*x.shape[:-1], size), x.dtype, lambda *at: x[(*at[:-1], start + at[-1])])

    return list(map(part, [0, *itertools.accumulate(sizes)], sizes))


def _is_kept(mask: Operand, shape: Sequence[int]) -> Operand:
    """The mask has each sample's length, or those and then each one's start, or a flag for each key."""
    batch, _, count, keys = shape
    if mask.shape == (batch,):
        return Operand((batch, 1, 1, keys), "bool", lambda n, _, __, j: j < mask[n])
    if mask.shape == (2 * batch,):
        return Operand((batch, 1, 1, keys), "bool", lambda n, _, __, j: (j < mask[n]) & (j >= mask[batch + n]))
    if mask.rank not in (2, 3):
        raise ModelError(f"a mask of the shape {list(mask.shape)} does not suit {count} queries and {keys} keys")
    flags = fitted(unsqueezed(mask, range(1, 5 - mask.rank)), tuple(shape))
    return mapped(lambda flag: flag > 0, flags, dtype="bool")


def _multi_head(call: NodeCall, given: Sequence[Operand], past: Sequence[Operand], mask: int) -> list[Operand]:
    """The result, and all keys and values."""
    queries, keys, values = (by_head(each, call.needed("num_heads")) for each in given)
    if past:
        keys, values = (joined([old, new], 2).stored("present") for old, new in zip(past, (keys, values), strict=True))
    before, filler = past[0].shape[2] if past else 0, call.attribute("mask_filter_value", -10_000.0)

    def masked(scores: Operand) -> Operand:
        if flags := call.optional(mask):
            offsets = mapped(
                lambda is_kept: kg.where(is_kept, 0.0, filler), _is_kept(flags, scores.shape), dtype="float32"
            )
            scores = biased(scores, offsets)
        scores = biased(scores, call.optional(5))
        if not call.attribute("unidirectional"):
            return scores
        return Operand(
            scores.shape, scores.dtype, lambda n, h, i, j: kg.where(j <= before + i, scores[n, h, i, j], -math.inf)
        )

    y, _ = attended(queries, keys, values, call.attribute("scale") or None, 0, masked)
    return [by_position(y.stored("mixed")).cast(call[0].dtype), keys, values]


def _multi_head_attention(call: NodeCall) -> list[Operand]:
    if call[0].rank != 3 or not call.optional(2):
        raise ModelError("its queries, keys and values are packed together, which is not supported")
    given = [call[0], call[1], call[2]]
    if bias := call.optional(3):
        sizes = [each.shape[-1] * (each.shape[1] if each.rank == 4 else 1) if each.rank else 0 for each in given]
        pairs = zip(given, _parts(bias, sizes), strict=True)
        given = [each if each.rank == 4 else biased(each, its).stored("biased") for each, its in pairs]
    return _multi_head(call, given, [call[6], call[7]] if call.optional(6) else [], 4)


def _attention(call: NodeCall) -> list[Operand]:
    """It projects its input itself, and its cache has keys and values along a first axis."""
    projected = biased(matmul(call[0], call[1]), call.optional(2)).stored("projected")
    given = _parts(projected, call.attribute("qkv_hidden_sizes") or [call[1].shape[-1] // 3] * 3)
    past = call.optional(4)
    if past and (past.rank != 5 or past.shape[0] != 2):
        raise ModelError(f"its past has the shape {list(past.shape)}, not keys and values along a first axis")

    def half(cache: Operand, which: int) -> Operand:
        return Operand(cache.shape[1:], cache.dtype, lambda *at: cache[(which, *at)])

    y, *present = _multi_head(call, given, [half(past, 0), half(past, 1)] if past else [], 3)
    return [y, joined([unsqueezed(each, [0]) for each in present], 0)] if call.wants(1) else [y]


def _appended(past: Operand | None, new: Operand, starts: Operand) -> Operand:
    """Each sample's new entries come after those that it has, and zeros after them."""
    if past is None or not past.size:
        return new
    shape, count = joined([past, new], 2).shape, new.shape[2]

    def element(n: Any, h: Any, j: Any, f: Any) -> Value:
        place = j - starts[n]
        fresh = kg.where(place < count, new[n, h, clamped(place, 0, count - 1), f], typed(0, new.dtype))
        return kg.where(j < past.shape[2], kg.where(place < 0, past[n, h, j, f], fresh), fresh)

    return Operand(shape, new.dtype, element)


def _group_query_attention(call: NodeCall) -> list[Operand]:
    heads, shared = call.needed("num_heads"), call.needed("kv_num_heads")
    if call.optional(1) and call[1].size:
        given = [call[0], call[1], call[2]]
    else:
        depth = call[0].shape[-1] // max(1, heads + 2 * shared) if call[0].rank else 0
        given = _parts(call[0], [heads * depth, shared * depth, shared * depth])
    queries, keys, values = map(by_head, given, (heads, shared, shared))
    (batch, _, count, _), past = queries.shape, call.optional(3)
    before, lasts = past.shape[2] if past and past.rank == 4 else 0, reshaped(call[5], (batch,)).cast("int32")
    starts = mapped(lambda last: clamped(last + 1 - count, 0, before), lasts)
    if call.attribute("do_rotary"):
        positions = call.optional(9) or Operand((batch, count), "int32", lambda n, i: starts[n] + i)
        tables = [rows_at(call[at], positions).stored(name) for at, name in ((7, "cos"), (8, "sin"))]
        queries, keys = (
            rotated(each, tables[0], tables[1], call.attribute("rotary_interleaved", 0)).stored("rotated")
            for each in (queries, keys)
        )
    keys, values = (_appended(call.optional(at), new, starts).stored("present") for at, new in ((3, keys), (4, values)))
    window = call.attribute("local_window_size", -1)

    def masked(scores: Operand) -> Operand:
        scores = biased(scores, call.optional(10))

        def element(n: Any, h: Any, i: Any, j: Any) -> Value:
            behind = starts[n] + i - j
            is_seen = kg.all(behind >= 0, j <= lasts[n], window < 0 or behind < window)
            # The outer test follows from the inner one, but needs no data, so whole blocks of keys can be skipped.
            return kg.where(j <= before + i, kg.where(is_seen, scores[n, h, i, j], -math.inf), -math.inf)

        return Operand(scores.shape, scores.dtype, element)

    y, _ = attended(queries, keys, values, call.attribute("scale") or None, call.attribute("softcap", 0), masked)
    return [by_position(y.stored("mixed")).cast(call[0].dtype), keys, values]


def _longest(node: Node, queries: Shape, *others: Shape) -> Shape:
    """A sample's last position must lie within the present, and within the tables of rotations."""
    total = queries[1] + (others[2][2] if others[2] else 0)
    return (smaller(total, others[6][0]) if node.attributes.get("do_rotary") else total,)


_COMMON = {"num_heads": int, "scale": float}
_MULTI_HEAD = {**_COMMON, "unidirectional": int, "mask_filter_value": float}
_GROUPED = {"causal": (1,), "qk_output": (0,), "sliding_window_cache": (0,), "smooth_softmax": (-1, 0)}
_UNFUSED = {"do_rotary": (0,), "past_present_share_buffer": (0,), "rotary_embedding_dim": (0,)}
RULES: Mapping[str, Rule] = {
    f"{RUNTIME}.Attention": Rule(
        _attention,
        choices=_UNFUSED,
        domain=RUNTIME,
        inputs=range(6),
        attributes={**_MULTI_HEAD, "qkv_hidden_sizes": list, **dict.fromkeys(_UNFUSED, int)},
    ),
    f"{RUNTIME}.MultiHeadAttention": Rule(
        _multi_head_attention, outputs=3, domain=RUNTIME, inputs=range(8), attributes=_MULTI_HEAD
    ),
    f"{RUNTIME}.GroupQueryAttention": Rule(
        _group_query_attention,
        choices=_GROUPED,
        outputs=3,
        domain=RUNTIME,
        indexed={5: _longest, 9: rows_of(7)},
        inputs=range(11),
        attributes={**_COMMON, "softcap": float}
        | dict.fromkeys(("kv_num_heads", "local_window_size", "do_rotary", "rotary_interleaved", *_GROUPED), int),
    ),
}

"""Products of matrices and tensors, each as one sum."""

import functools
import operator
import re
from collections.abc import Mapping
from typing import Any

from kernelgen.compute.value import Value
from kernelgen.expr.dtypes import FLOATS
from kernelgen.graph.dims import equated
from kernelgen.graph.nodes import ModelError
from kernelgen.onnx.calls import NodeCall, Rule
from kernelgen.onnx.operands import Operand, common_shape, fitted, mapped, over, transposed


def matmul(a: Operand, b: Operand) -> Operand:
    if not a.rank or not b.rank or (depth := equated(a.shape[-1], b.shape[-min(2, b.rank)])) is None:
        raise ModelError(f"the shapes {list(a.shape)} and {list(b.shape)} cannot be multiplied")
    batch, rows = common_shape(a.shape[:-2], b.shape[:-2]), a.shape[-2:-1]
    columns = b.shape[-1:] if b.rank > 1 else ()

    def element(*at: Any) -> Any:
        outer, row, column = at[: len(batch)], at[len(batch) :][: len(rows)], at[len(batch) + len(rows) :]
        return over(
            "add", [depth], lambda k: a.broadcast((*outer, *row, k)) * b.broadcast((*outer, k, *column)), a.dtype
        )

    return Operand((*batch, *rows, *columns), a.dtype, element)


def _scaled(x: Operand, factor: float) -> Operand:
    if factor == 1:
        return x
    return mapped(lambda value: value * factor, x if x.dtype in FLOATS else x.cast("float64")).cast(x.dtype)


def _gemm(call: NodeCall) -> Operand:
    a, b, c, beta = call[0], call[1], call.optional(2), call.attribute("beta", 1.0)
    if b.rank != 2 or not a.rank or (a.rank != 2 and call.is_before(29)):
        raise ModelError(f"it multiplies matrices, not the shapes {list(a.shape)} and {list(b.shape)}")
    if call.attribute("transA") and a.rank > 1:
        a = transposed(a, [*range(a.rank - 2), a.rank - 1, a.rank - 2])
    if call.attribute("transB"):
        b = transposed(b, [1, 0])
    y = _scaled(matmul(a, b), call.attribute("alpha", 1.0))
    return y if c is None or beta == 0 else mapped(operator.add, y, _scaled(fitted(c, y.shape), beta))


def _labels(term: str, count: int) -> list[str]:
    """An ellipsis becomes `count` labels, numbered from its right end so that it broadcasts."""
    before, dots, after = term.partition("...")
    return [*before, *(str(at) for at in reversed(range(count if dots else 0))), *after]


def _einsum(call: NodeCall) -> Operand:
    operands, equation = call.every(), call.attribute("equation").replace(" ", "")
    left, arrow, right = equation.partition("->")
    terms, sizes = left.split(","), dict[str, int]()
    is_valid = all(re.fullmatch(r"[a-zA-Z]*(\.\.\.)?[a-zA-Z]*", term) for term in (*terms, right))
    labels = [_labels(term, x.rank - len(term) + 3) for term, x in zip(terms, operands, strict=False)]
    if not is_valid or len(terms) != len(operands) or [len(its) for its in labels] != [x.rank for x in operands]:
        raise ModelError(f"the equation {equation!r} does not suit the shapes {[list(x.shape) for x in operands]}")
    for its, x in zip(labels, operands, strict=True):
        for label, size in zip(its, x.shape, strict=True):
            (sizes[label],) = common_shape((sizes.get(label, 1),), (size,))
    once = "".join(sorted(label for label in sizes if label.isalpha() and left.count(label) == 1))
    kept = _labels(right if arrow else "..." + once, sum(map(str.isdigit, sizes)))
    if len(set(kept) & set(sizes)) < len(kept):
        raise ModelError(f"the result of the equation {equation!r} has a label twice, or one that no input has")
    summed = [label for label in sizes if label not in kept]

    def product(*at: Any) -> Value:
        index = dict(zip([*kept, *summed], at, strict=True))
        factors = (x.broadcast([index[label] for label in its]) for its, x in zip(labels, operands, strict=True))
        return functools.reduce(operator.mul, factors)

    shape, extents, dtype = tuple(map(sizes.__getitem__, kept)), [sizes[each] for each in summed], operands[0].dtype
    return Operand(shape, dtype, lambda *at: over("add", extents, lambda *k: product(*at, *k), dtype))


RULES: Mapping[str, Rule] = {
    "MatMul": Rule(lambda call: matmul(call[0], call[1])),
    "Gemm": Rule(_gemm),
    "Einsum": Rule(_einsum),
}

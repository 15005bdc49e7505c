"""Computes an operator with NumPy, straight from its formulas. It uses neither the simplifier nor lowering."""

import collections
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import numpy.typing as npt

from kernelgen.compute.operator import Formula, Operator
from kernelgen.expr.dtypes import QUARTERS
from kernelgen.expr.nodes import Buffer, Const, Expr, Load, Op, Sum, Var, buffer_over, loads_in, walk

Array = npt.NDArray[Any]
Tensors = Mapping[str, Array | Formula]  # one that is not stored is computed where it is read

_LARGEST = {"float8_e4m3fn": 448.0, "float8_e5m2": 57344.0}
_DOTS = {"dot4": np.uint8, "dot2": np.int16}  # the fields of a word, which meet as many signed bytes
_POINTS = 1 << 19  # evaluated at once
_FACTOR_POINTS = 1 << 24  # of one factor of a product that BLAS sums
_STORED_ELEMENTS, _MOST_PASSES = 1 << 26, 8  # a larger tensor is rather computed so many times than stored


def _erf(values: Array) -> Any:
    from scipy.special import erf

    return erf(values)


def _fields(words: Array, dtype: type) -> Array:
    """Along a new last axis."""
    return np.ascontiguousarray(np.asarray(words)[..., None]).view(dtype)


def _factors(dot: str, a: Array, b: Array) -> list[Array]:
    return [_fields(a, _DOTS[dot]), _fields(b, np.int8)]


def _dot(name: str, a: Array, b: Array) -> Any:
    a, b = _factors(name, a, b)
    return (a.astype(np.int32) * b).sum(-1, np.int32)


def _pairs(a: Array, b: Array) -> Any:
    """Each half of a word is the saturated sum of two of the products of `dot4`."""
    a, b = _factors("dot4", a, b)
    products = a.astype(np.int32) * b
    return (
        np.clip(products[..., ::2] + products[..., 1::2], -32768, 32767)
        .astype(np.int16, order="C")
        .view(np.int32)[..., 0]
    )


def _add_halves(a: Array, b: Array) -> Any:
    return np.add(_fields(a, np.int16), _fields(b, np.int16), order="C").view(np.int32)[..., 0]


_FUNCTIONS: Mapping[str, Callable[..., Any]] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    **{name: functools.partial(_dot, name) for name in _DOTS},
    "pairs": _pairs,
    "add_halves": _add_halves,
    "sum_halves": lambda words: _fields(words, np.int16).sum(-1, np.int32),
    "div": np.divide,
    "neg": np.negative,
    "abs": np.abs,
    "floordiv": np.floor_divide,
    "mod": np.mod,
    "min": np.minimum,
    "max": np.maximum,
    "select": np.where,
    "sqrt": np.sqrt,
    "exp": np.exp,
    "log": np.log,
    "tanh": np.tanh,
    "erf": _erf,
    "sin": np.sin,
    "cos": np.cos,
    "pow": np.power,
    "floor": np.floor,
    "ceil": np.ceil,
    "trunc": np.trunc,
    "rint": np.rint,
    "bitand": np.bitwise_and,
    "bitor": np.bitwise_or,
    "xor": np.bitwise_xor,
    "shl": np.left_shift,
    "shr": np.right_shift,
    "float_bits": lambda values: np.asarray(values).view(f"i{values.itemsize}"),
    "lt": np.less,
    "le": np.less_equal,
    "ge": np.greater_equal,
    "eq": np.equal,
    "ne": np.not_equal,
    "and": np.logical_and,
    "or": np.logical_or,
    "not": np.logical_not,
}


def dtype_named(name: str) -> Any:
    if name == "bfloat16" or name in QUARTERS:
        import ml_dtypes

        return getattr(ml_dtypes, name)
    return np.dtype("int64" if name == "index" else name)


def _gathered(tensor: Array, indices: Sequence[Array]) -> Any:
    """Where each index counts up along a dimension of its own, it is a view, which is many times faster."""
    slices, places = [], []
    for index in indices:
        first = int(index.flat[0])
        places += [at for at, size in enumerate(index.shape) if size > 1]
        if index.size != max(index.shape, default=1) or np.any(index.ravel() != np.arange(first, first + index.size)):
            return tensor[tuple(indices)]
        slices.append(slice(first, first + index.size))
    if len(set(places)) < len(places) or len({index.ndim for index in indices if index.size > 1}) > 1:
        return tensor[tuple(indices)]
    shape = np.broadcast_shapes(*(index.shape for index in indices))
    return tensor[tuple(slices)].squeeze().transpose(np.argsort(places)).reshape(shape)


def values_of(expr: Expr, points: Mapping[Any, Array], tensors: Tensors) -> Array:
    """At the points, which broadcast. A load that a `select` does not take reads some other element."""
    order = list(walk(expr))
    last_use = {child: node for node in order for child in node.children}
    known: dict[Expr, Any] = {}
    value: Any
    for node in order:
        args = [known[child] for child in node.children]
        match node:
            case Const():
                value = np.array(node.value, dtype_named(node.dtype))
            case Var() | Op("previous"):
                value = points[node]
            case Sum():
                value = sum((arg * factor for arg, (_, factor) in zip(args, node.terms, strict=True)), node.constant)
            case Load():
                clipped = [np.clip(at, 0, size - 1) for at, size in zip(args, node.buffer.shape, strict=False)]
                if isinstance(tensor := tensors[node.buffer.name], Formula):
                    region = [range(at.min(), at.max() + 1) for at in clipped]
                    tensor, clipped = _region_of(tensor, region, tensors), [at - at.min() for at in clipped]
                value = _gathered(tensor, clipped)
            case Op("cast") if node.dtype in QUARTERS:
                value = np.asarray(np.clip(args[0], -_LARGEST[node.dtype], _LARGEST[node.dtype])).astype(
                    dtype_named(node.dtype)
                )
            case Op("cast"):
                value = np.asarray(args[0]).astype(dtype_named(node.dtype))
            case Op("and" | "or" | "min" | "max"):
                value = functools.reduce(_FUNCTIONS[node.name], args)
            case Op():
                value = _FUNCTIONS[node.name](*args)
        known[node] = value
        for child in {child for child in node.children if last_use[child] is node}:
            del known[child]
    return np.asarray(known[expr])


def _grid(axes: Sequence[Var], box: Sequence[range]) -> dict[Var, Array]:
    return dict(zip(axes, np.ix_(*(np.arange(side.start, side.stop) for side in box)), strict=True))


def _boxes(
    axes: Sequence[Var], limits: Sequence[tuple[frozenset[Var], int]], region: Sequence[range] = ()
) -> Iterator[tuple[range, ...]]:
    """They cover the region of the first axes, and all the others, with at most so many points along each set."""
    whole = {axis: range(axis.extent) for axis in axes} | dict(zip(axes, region, strict=False))
    sides = {axis: len(its) for axis, its in whole.items()}
    for among, most in limits:
        while math.prod(sides[axis] for axis in among) > most:
            longest = max((axis for axis in axes if axis in among), key=sides.__getitem__)
            sides[longest] = (sides[longest] + 1) // 2
    return itertools.product(
        *([whole[axis][at : at + side] for at in range(0, len(whole[axis]), side)] for axis, side in sides.items())
    )


@np.errstate(all="ignore")
def first_point(index: Expr, size: Expr, condition: Expr, axes: Sequence[Var]) -> tuple[int, list[int]] | None:
    """A value of the index outside 0 to `size` - 1 where the condition holds, with the point that gives it."""
    for box in _boxes(axes, [(frozenset(axes), _POINTS)]):
        grid = _grid(axes, box)
        at = np.broadcast_to(values_of(index, grid, {}), tuple(map(len, box)))
        if (outside := values_of(condition, grid, {}) & ((at < 0) | (at >= values_of(size, grid, {})))).any():
            point = np.unravel_index(outside.argmax(), outside.shape)
            return int(at[point]), [side[step] for side, step in zip(box, point, strict=True)]
    return None


def _product_sum(factors: Sequence[Array], kept: int, shape: Sequence[int]) -> Array:
    """Over all dimensions but the first `kept`, by BLAS."""
    is_exact = math.prod([*shape[kept:], *(float(np.abs(each.astype(float)).max()) for each in factors)]) < 2**53
    wide = np.float64 if factors[0].dtype.kind == "f" or is_exact else np.int64
    dimensions = [[at for at, size in enumerate(factor.shape) if size > 1] for factor in factors]
    used = {at for its in dimensions for at in its}
    operands: list[Any] = []
    for factor, its in zip(factors, dimensions, strict=True):
        operands += [factor.squeeze().astype(wide), its]
    total: Array = np.asarray(np.einsum(*operands, [at for at in range(kept) if at in used], optimize=True))
    total = total * math.prod(size for at, size in enumerate(shape) if at >= kept and at not in used)
    total = total.reshape([shape[at] if at in used else 1 for at in range(kept)])
    return total if factors[0].dtype.kind == "f" else total.astype(np.int64)


def _elementwise(body: Expr, axes: Sequence[Var], tensors: Tensors) -> Array:
    return tensor_of(Formula(buffer_over("", body.dtype, axes), tuple(axes), body), tensors)


def _scanned(formula: Formula, tensors: Tensors) -> Array:
    axes, previous, along = formula.axes, formula.ordering, formula.ordered_axis
    grid, place = _grid(axes, [range(axis.extent) for axis in axes]), axes.index(along)
    carried = values_of(previous.args[0], grid, tensors)
    if (term := formula.running_term) is not None and isinstance(formula.body, Op):
        combine: Any = _FUNCTIONS[formula.body.name]
        wide = np.float64 if carried.dtype.kind == "f" else carried.dtype
        total: Array = combine(carried, combine.accumulate(_elementwise(term, axes, tensors), place, wide))
        return total.astype(carried.dtype)
    result = np.empty(formula.buffer.shape, carried.dtype)
    for step in range(along.extent):
        carried = values_of(formula.body, {**grid, along: np.array(step), previous: carried}, tensors)
        result[(*[slice(None)] * place, slice(step, step + 1))] = carried
    return result


def along_rows(formula: Formula, expr: Expr, tensors: Tensors) -> Array:
    """For each of the elements that a top-k chooses among."""
    axes = [formula.reduce_axes[0] if axis is formula.ordered_axis else axis for axis in formula.axes]
    return _elementwise(expr, axes, tensors)


def order_of(formula: Formula, tensors: Tensors) -> Array:
    """Of a top-k's whole rows."""
    keys = along_rows(formula, formula.ordering.args[0], tensors)
    return np.argsort(~keys, formula.axes.index(formula.ordered_axis), kind="stable")


def _ranked(formula: Formula, tensors: Tensors) -> Array:
    ranks = formula.ordered_axis
    return order_of(formula, tensors).take(range(ranks.extent), formula.axes.index(ranks)).astype(np.int32)


@np.errstate(all="ignore")
def tensor_of(formula: Formula, tensors: Tensors) -> Array:
    if formula.is_ordered:
        return (_scanned if formula.reducer == "scan" else _ranked)(formula, tensors)
    return _region_of(formula, [range(axis.extent) for axis in formula.axes], tensors)


def _region_of(formula: Formula, region: Sequence[range], tensors: Tensors) -> Array:
    dtype, kept, body = dtype_named(formula.buffer.dtype), len(formula.axes), formula.body
    axes = (*formula.axes, *formula.reduce_axes)
    is_product = formula.reducer == "add" and isinstance(body, Op) and body.name in ("mul", *_DOTS)
    factors = body.children if is_product else (body,)
    limits = [(factor.variables, _FACTOR_POINTS) for factor in factors] if is_product else [(frozenset(axes), _POINTS)]
    summed = np.float64 if formula.buffer.dtype.startswith("float") else dtype
    result = np.empty(tuple(map(len, region)), summed if formula.reducer == "add" else dtype)
    for box in _boxes(axes, limits, region):
        grid, shape = _grid(axes, box), tuple(map(len, box))
        parts = [values_of(factor, grid, tensors) for factor in factors]
        if is_product:
            if isinstance(body, Op) and body.name in _DOTS:
                parts = _factors(body.name, *(np.array(each, ndmin=len(shape)) for each in parts))
                shape = (*shape, parts[0].shape[-1])
            part = _product_sum(parts, kept, shape).astype(result.dtype)
        elif formula.reducer:
            combine: Any = _FUNCTIONS[formula.reducer]
            part = combine.reduce(np.broadcast_to(parts[0], shape), tuple(range(kept, len(axes))), result.dtype)
        else:
            (part,) = parts
        place = tuple(
            slice(side.start - its.start, side.stop - its.start) for side, its in zip(box, region, strict=False)
        )
        is_first = all(side.start == 0 for side in box[kept:])
        result[place] = part if is_first else _FUNCTIONS[formula.reducer or ""](result[place], part)
    return result.astype(dtype, copy=False)


def _unstored(operator: Operator) -> set[Buffer]:
    """The large tensors, such as attention's scores, that a few passes read piece by piece."""
    passes: dict[Buffer, float] = collections.defaultdict(float, {each.buffer: math.inf for each in operator.arguments})
    found = set()
    for formula in reversed(operator.formulas):
        if formula.buffer.size > _STORED_ELEMENTS and passes[formula.buffer] <= _MOST_PASSES and not formula.is_ordered:
            found.add(formula.buffer)
        for read in loads_in(formula.body):
            is_plain = all(isinstance(at, Var | Const) for at in read.indices) and not formula.is_ordered
            passes[read.buffer] += (
                math.inf if not is_plain else passes[formula.buffer] if formula.buffer in found else 1
            )
    return found


def evaluate(
    operator: Operator, inputs: Mapping[str, Array], computed: Callable[[Formula, Tensors], Array] = tensor_of
) -> dict[str, Array]:
    """The outputs by name. Sums of floats are taken in float64."""
    tensors: dict[str, Any] = {
        each.buffer.name: np.asarray(inputs[each.buffer.name]).astype(dtype_named(each.buffer.dtype), copy=False)
        for each in operator.arguments
        if not each.is_output
    }
    unstored = _unstored(operator)
    for formula in operator.formulas:
        tensors[formula.buffer.name] = formula if formula.buffer in unstored else computed(formula, tensors)
    outputs = (each for each in operator.arguments if each.is_output)
    return {each.buffer.name: tensors[each.buffer.name].astype(dtype_named(each.dtype), copy=False) for each in outputs}

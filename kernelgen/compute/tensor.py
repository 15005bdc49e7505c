"""Tensors and axes as a user makes them."""

import inspect
import itertools
import math
import numbers
import operator
import sys
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NoReturn

from kernelgen.compute.checks import check_formula
from kernelgen.compute.definition import Read, TensorDefinition
from kernelgen.compute.operator import Formula, is_carried
from kernelgen.compute.value import Value, alike, as_type, chosen, derived, working_type
from kernelgen.errors import DefinitionError
from kernelgen.expr import simplify
from kernelgen.expr.dtypes import BOOL, FLOATS, INDEX, INTEGERS, identity_of, is_integer
from kernelgen.expr.facts import NO_FACTS
from kernelgen.expr.lengths import axis_for
from kernelgen.expr.nodes import (
    ZERO,
    Buffer,
    Const,
    Expr,
    Load,
    Size,
    Var,
    axis_of,
    buffer_over,
    const,
    length_of,
    load,
    sizes_in,
    stride_of,
)

MAX_RANK, MAX_ELEMENTS, MAX_VALUES = 16, 2**31 - 1, 4096
_serial = itertools.count()  # tells apart what a user names alike


@dataclass(frozen=True, eq=False)
class Axis(Value):
    """An axis to reduce over."""

    var: Var = field(kw_only=True)
    limit: Value | None = field(kw_only=True, default=None)  # its extent, if that depends on indices or on data


class Tensor(TensorDefinition):
    """An input, or the result of a formula. Index it to use it in another formula."""

    def __iter__(self) -> NoReturn:
        raise DefinitionError(f"Python cannot loop over {self}; use kg.compute or kg.sum")

    def _unindexed(self, *_: Any) -> NoReturn:
        raise DefinitionError(f"{self} is not an expression; give it indices, as in x[i], within kg.compute")

    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __truediv__ = __matmul__ = __neg__ = _unindexed

    def __getitem__(self, given: Any) -> Value:
        caller = sys._getframe(1)
        return self._element(self._indices(given), (caller.f_code.co_filename, caller.f_lineno))

    def unchecked(self, given: Any) -> Value:
        """An element whose indices are known to be in range, where run-time sizes keep the compiler from proving it."""
        return self._element(self._indices(given), None)

    def _indices(self, given: Any) -> list[Value]:
        given = given if isinstance(given, tuple) else (given,)
        if len(given) != len(self.shape):
            raise DefinitionError(f"wrong rank: {self} has the shape {self.shape}, but is given {len(given)} indices")
        if any(index is None or index is Ellipsis or isinstance(index, slice) for index in given):
            raise DefinitionError(f"{self} cannot be sliced; give it one index for each dimension")
        indices = [alike("index", index)[0] for index in given]
        if wrong := [index.dtype for index in indices if not is_integer(index.dtype)]:
            raise DefinitionError(f"mismatched dtypes: an index of {self} is {wrong[0]}; use // or kg.cast")
        return [as_type(index, INDEX) for index in indices]

    def _element(self, indices: Sequence[Value], place: tuple[str, int] | None) -> Value:
        element = load(self.buffer, (index.node for index in indices))
        if self.dtype == BOOL:
            node = simplify.make("ne", element, const(0, element.dtype))
        else:
            node = simplify.cast(element, working_type(self.dtype))
        return derived(node, self.dtype, Value(element, self.dtype, {element: Read(self, place)}), *indices)


def _unique(name: Any, kind: str = "") -> str:
    if not isinstance(name, str):
        raise DefinitionError(f"a name must be a string, not {name!r:.60}")
    return f"{name}#{kind}{next(_serial):012}"


def checked_dtype(dtype: Any) -> str:
    name = str(getattr(dtype, "__name__", dtype)).strip().lower()
    if name not in (known := (*FLOATS, *INTEGERS, BOOL)):
        raise DefinitionError(f"{name!r} is not a dtype of generated kernels; choose from {', '.join(known)}")
    return name


def size(name: str, least: int, most: int) -> Value:
    """A size that the kernel is given when it is called. It may stand in shapes, and in formulas as an index does."""
    if not 0 <= least <= most <= MAX_ELEMENTS:
        raise DefinitionError(f"{name} runs from {least} to {most}; a size must be from 0 to 2**31 - 1")
    return Value(Size(name, most + 1, least), INDEX)


def _length(given: Any) -> Expr:
    if isinstance(given, Value) and given.dtype == INDEX and (given.is_size or isinstance(given.node, Const)):
        return given.node
    return const(operator.index(given))


def too_large(of: str, shape: tuple[int, ...]) -> DefinitionError:
    return DefinitionError(f"{of} has the shape {shape}; the limits are {MAX_RANK} dimensions and 2**31 - 1 elements")


def _checked_axes(shape: Any, of: str, is_stored: bool = True) -> list[Var]:
    """They have no names yet. Whether a computed tensor is stored is known only once the operator is."""
    try:
        lengths = tuple(map(_length, shape if isinstance(shape, Iterable) else [shape]))
    except TypeError:
        raise DefinitionError(f"the shape of {of} must be whole numbers, not {shape!r:.60}; divide with //") from None
    ranges = list(map(NO_FACTS.bounds, lengths))
    # A run-time length may be 0, as that of a cache is at first.
    if not lengths or any(low < 0 or high < 1 for low, high in ranges):
        hint = "every size must be at least 1" if lengths else "for one number, write (1,)"
        raise DefinitionError(f"{of} has the empty shape {tuple(low for low, _ in ranges)}; {hint}")
    sizes = tuple(high for _, high in ranges)
    if len(sizes) > MAX_RANK or (math.prod(sizes) if is_stored else max(sizes)) > MAX_ELEMENTS:
        raise too_large(of, sizes)
    return [axis_for("", length) for length in lengths]


def renamed(axis: Var, name: str) -> Var:
    return axis_of(name, axis.extent, length_of(axis))


def _buffer(name: str, dtype: str, axes: Sequence[Var]) -> Buffer:
    return buffer_over(_unique(name), "uint8" if dtype == BOOL else dtype, axes)


def _shape(buffer: Buffer) -> tuple[Any, ...]:
    return tuple(each.value if isinstance(each, Const) else Value(each, INDEX) for each in buffer.actual_shape)


def _checked_numbers(given: Any, dtype: str, of: str) -> tuple[float, ...]:
    listed = tuple(given) if isinstance(given, Iterable) else ()
    if not 0 < len(listed) <= MAX_VALUES or not all(
        isinstance(each, numbers.Real) and math.isfinite(each) for each in listed
    ):
        raise DefinitionError(f"{of} must be finite numbers, at most {MAX_VALUES}")
    for each in listed:
        alike("range", Value(ZERO, "uint8" if dtype == BOOL else dtype), each)
    return tuple(map(float if dtype in FLOATS else int, listed))


def placeholder(
    shape: Sequence[int | Value] | int | Value,
    dtype: Any = "float32",
    name: str = "input",
    range: tuple[float, float] | None = None,
    values: Sequence[float] | None = None,
) -> Tensor:
    """An input. Candidates are checked on random data: within `range`, or drawn from `values`."""
    axes, dtype = _checked_axes(shape, f"the tensor {name!r}"), checked_dtype(dtype)
    if range is not None:
        ends = _checked_numbers(range, dtype, f"the range of {name!r}")
        if len(ends) != 2 or ends[0] > ends[1] or values is not None:
            raise DefinitionError(
                f"the range of {name!r} must be two numbers, the low one first, and go without `values`"
            )
        range = (ends[0], ends[1])
    drawn = None if values is None else _checked_numbers(values, dtype, f"the values of {name!r}")
    buffer = _buffer(name, dtype, axes)
    return Tensor(name, _shape(buffer), dtype, buffer, range=range, values=drawn)


def stand_in(shape: Sequence[int | Value], dtype: str, name: str) -> Tensor:
    """An input that another part of a model computes. It may be of any size, since it may never be stored."""
    buffer = _buffer(name, checked_dtype(dtype), _checked_axes(shape, f"the tensor {name!r}", is_stored=False))
    return Tensor(name, _shape(buffer), dtype, buffer)


def position(var: Var) -> Value:
    return Value(var if var.extent > 1 else ZERO, INDEX)


def _longest(extent: Expr, of: str) -> Value:
    """The most that an extent which varies can be. Where it is affine, that may depend on run-time sizes."""
    if (most := NO_FACTS.bounds(extent).high) >= MAX_ELEMENTS:
        raise DefinitionError(f"the extent of {of} comes from data, and needs a limit; write kg.minimum(extent, MOST)")
    strides = {var: stride_of(extent, var) for var in extent.variables - sizes_in(extent)}
    if not extent.buffers and None not in strides.values():
        ends = {var: length_of(var) - 1 if (stride or 0) > 0 else ZERO for var, stride in strides.items()}
        if NO_FACTS.bounds(longest := simplify.substitute(extent, ends)).low > 0:
            return Value(longest, INDEX)
    return Value(const(max(1, most)), INDEX)


def reduce_axis(extent: int | Value, name: str = "k") -> Axis:
    """An index from 0 to `extent` - 1, for `sum`, `max` or `min` to run through. The extent may use other indices."""
    if isinstance(extent, Iterable):
        raise DefinitionError(f"reduce_axis takes one size, not {extent!r:.60}; add an offset where you use the axis")
    of, limit = f"the axis {name!r}", None
    if isinstance(extent, Value) and is_integer(extent.dtype) and not extent.is_size:
        limit = as_type(extent, INDEX)
        extent = _longest(limit.node, of)
    var = renamed(_checked_axes(extent, of)[0], _unique(name, "r"))
    return Axis(position(var).node, INDEX, var=var, limit=limit)


def as_data(value: Any) -> Value:
    (typed,) = alike("compute", value)
    return as_type(typed, "int32") if typed.dtype == INDEX else typed


def reduction(reducer: str, value: Any, axis: Any) -> Value:
    """It becomes a tensor of its own, over the other axes that it uses."""
    axes = list(axis) if isinstance(axis, list | tuple) else [axis]
    if not axes or not all(isinstance(each, Axis) for each in axes) or len(set(map(id, axes))) < len(axes):
        raise DefinitionError("`axis` must be a kg.reduce_axis, or a list of different ones")
    if (body := as_data(value)).dtype == BOOL:
        raise DefinitionError("mismatched dtypes: a condition cannot be reduced; use kg.where or kg.cast")
    for each in reversed(axes):
        if each.limit is not None:
            body = chosen(each < each.limit, body, identity_of(reducer, working_type(body.dtype)))
    if is_carried(body.node):
        raise DefinitionError("the previous element of a scan cannot be used within kg.sum, kg.max or kg.min")
    bound = tuple(each.var for each in axes)
    free = sorted(body.node.variables - {*bound, *sizes_in(body.node)}, key=lambda var: var.name.rpartition("#")[2])
    free = free or [Var(_unique("i"), 1)]
    name = "sum" if reducer == "add" else reducer
    buffer = _buffer(name, body.node.dtype, free)
    formula = Formula(buffer, tuple(free), body.node, reducer, bound)
    tensor = Tensor(name, _shape(buffer), body.dtype, buffer, formula, body.reads, is_implicit=True)
    return tensor._element(list(map(position, free)), ("", 0))


def _axis_names(function: Any, rank: int, of: str) -> list[str]:
    if not callable(function):
        raise DefinitionError(f"{of} needs a function of its indices, such as lambda i: x[i]")
    signature = inspect.signature(function)
    try:
        bound = signature.bind(*range(rank)).arguments
    except TypeError:
        raise DefinitionError(f"wrong rank: {of} has {rank} dimensions, but its function takes {signature}") from None
    named = [name for name, value in bound.items() if isinstance(value, int)]
    return [*named, *(f"i{at}" for at in range(len(named), rank))]


def named_axes(shape: Any, function: Any, of: str) -> tuple[Var, ...]:
    """Named after the function's parameters."""
    unnamed = _checked_axes(shape, of, is_stored=False)
    return tuple(map(renamed, unnamed, map(_unique, _axis_names(function, len(unnamed), of))))


def defined(
    name: str, dtype: str, axes: tuple[Var, ...], value: Value, reducer: str | None, over: tuple[Var, ...] = ()
) -> Tensor:
    buffer = _buffer(name, dtype, axes)
    return Tensor(name, _shape(buffer), dtype, buffer, Formula(buffer, axes, value.node, reducer, over), value.reads)


def compute(shape: Sequence[int | Value] | int | Value, function: Callable[..., Any], name: str = "output") -> Tensor:
    """The tensor whose element at some indices is `function` of those."""
    axes = named_axes(shape, function, of := f"the tensor {name!r}")
    if (returned := function(*map(position, axes))) is None:
        raise DefinitionError(f"the function of {of} returns nothing")
    value = as_data(returned)
    check_formula(value, axes, of)
    sizes = _shape(buffer := _buffer(name, value.dtype, axes))
    if isinstance(value.node, Load) and (inner := value.reads[value.node].tensor).is_implicit and inner.formula:
        whole = {axis for axis in axes if axis.extent > 1} <= set(inner.formula.axes)
        if whole and inner.buffer.dtype == buffer.dtype:
            formula = Formula(buffer, axes, inner.formula.body, inner.formula.reducer, inner.formula.reduce_axes)
            return Tensor(name, sizes, value.dtype, buffer, formula, inner.reads)
    formula = Formula(buffer, axes, simplify.cast(value.node, buffer.dtype))
    return Tensor(name, sizes, value.dtype, buffer, formula, value.reads)

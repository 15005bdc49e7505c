"""What a user's formula computes with: expressions that have Python's operators, and check their types."""

import math
import numbers
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NoReturn

from kernelgen.compute.definition import Read
from kernelgen.compute.operator import is_carried
from kernelgen.errors import DefinitionError
from kernelgen.expr import simplify
from kernelgen.expr.dtypes import BOOL, FLOATS, INDEX, INTEGERS, NARROW_FLOATS, integer_range, is_integer, size_of
from kernelgen.expr.facts import NO_FACTS
from kernelgen.expr.nodes import Const, Expr, Load, const, sizes_in

MAX_DEPTH = 500  # of operations within one another, in one formula
_SIGNS = {"add": "+", "sub": "-", "mul": "*", "div": "/", "floordiv": "//", "mod": "%", "select": "kg.where"}
_SIGNS |= {"bitand": "&", "bitor": "|", "xor": "^", "shl": "<<", "shr": ">>", "pow": "**"}
_MULTIPLIED_POWER = 64  # the largest constant exponent that becomes multiplications


def working_type(dtype: str) -> str:
    return "float32" if dtype in NARROW_FLOATS else dtype


def _operators(name: str) -> "tuple[Callable[[Value, Any], Value], Callable[[Value, Any], Value]]":
    """The method for a binary operator, and its reflection."""
    return lambda a, b: _BINARY[name](name, a, b), lambda a, b: _BINARY[name](name, b, a)


@dataclass(frozen=True, eq=False)
class Value:
    """An expression in a user's formula, with Python's operators and checks of types."""

    node: Expr  # of the working type
    dtype: str
    reads: Mapping[Load, Read] = field(default_factory=dict)
    depth: int = 0

    __array_ufunc__ = None  # a NumPy number on the left then leaves the work to us
    __hash__ = object.__hash__

    def __repr__(self) -> str:
        return str(self.node) if self.is_size else f"<{self.dtype} expression>"

    @property
    def is_size(self) -> bool:
        """Whether it is an integer that depends on run-time sizes alone."""
        node = self.node
        return self.dtype == INDEX and not node.buffers and bool(node.variables) and node.variables == sizes_in(node)

    def __bool__(self) -> bool:
        if self.dtype == BOOL and isinstance(self.node, Const):  # as a test of run-time sizes that their ranges settle
            return bool(self.node.value)
        raise DefinitionError(
            "an expression has no value yet, so Python's if, and, or, not, min, max and a < b < c cannot use it; "
            "write kg.where, kg.all, kg.any, kg.minimum or kg.maximum"
        )

    def __index__(self) -> NoReturn:
        if self.is_size:
            raise DefinitionError(f"{self} is known only at run time, so Python cannot count or slice with it")
        raise DefinitionError("an expression is not a Python number; use kernelgen's functions on it, such as kg.exp")

    __add__, __radd__ = _operators("add")
    __sub__, __rsub__ = _operators("sub")
    __mul__, __rmul__ = _operators("mul")
    __truediv__, __rtruediv__ = _operators("div")
    __floordiv__, __rfloordiv__ = _operators("floordiv")
    __mod__, __rmod__ = _operators("mod")
    __lt__, __gt__ = _operators("lt")
    __le__, __ge__ = _operators("le")
    __pow__, __rpow__ = _operators("pow")
    __and__ = __rand__ = _operators("bitand")[0]
    __or__ = __ror__ = _operators("bitor")[0]
    __xor__ = __rxor__ = _operators("xor")[0]
    __lshift__, __rlshift__ = _operators("shl")
    __rshift__, __rrshift__ = _operators("shr")

    def __neg__(self) -> "Value":
        return arithmetic("neg", self)

    def __pos__(self) -> "Value":
        return self

    def __abs__(self) -> "Value":
        return arithmetic("abs", self)

    def __eq__(self, other: Any) -> "Value":  # type: ignore[override]
        return _compared("eq", self, other)

    def __ne__(self, other: Any) -> "Value":  # type: ignore[override]
        return _compared("ne", self, other)

    def __invert__(self) -> "Value":
        if self.dtype in INTEGERS:
            return _bitwise("xor", self, integer_range(self.dtype)[1] if self.dtype.startswith("u") else -1)
        return -1 - self if self.dtype == INDEX else logic("not", self)


def derived(node: Expr, dtype: str, *sources: Value) -> Value:
    if (depth := 1 + max((source.depth for source in sources), default=0)) > MAX_DEPTH:
        raise DefinitionError(f"a formula may nest {MAX_DEPTH} operations; use kg.sum, or several kg.compute")
    if dtype == INDEX and max(map(abs, NO_FACTS.bounds(node))) >= 2**31 and not (node.buffers or is_carried(node)):
        raise DefinitionError('an index must stay below 2**31; for more, use kg.cast(i, "int64")')
    return Value(node, dtype, {load: read for source in sources for load, read in source.reads.items()}, depth)


def _natural_type(operand: Any) -> str:
    if isinstance(operand, Value):
        return operand.dtype
    if isinstance(operand, bool) or type(operand).__name__ in ("bool", "bool_"):
        return BOOL
    if isinstance(operand, numbers.Real):
        return INDEX if isinstance(operand, numbers.Integral) else "float32"
    hint = "; give it indices, as in x[i]" if type(operand).__name__ == "Tensor" else ""
    raise DefinitionError(f"{operand!r:.60} is neither an expression nor a number{hint}")


def as_type(operand: Any, dtype: str) -> Value:
    """A number or an index adapts to the data that it meets. Nothing else does."""
    if isinstance(operand, Value):
        if operand.dtype == dtype:
            return operand
        return derived(simplify.cast(operand.node, working_type(dtype)), dtype, operand)
    if dtype in INTEGERS and not integer_range(dtype)[0] <= operand <= integer_range(dtype)[1]:
        raise DefinitionError(f"{operand!r} is out of the range of {dtype}; use kg.cast")
    if dtype in FLOATS and dtype != "float64" and abs(operand) > 3.4028235677973366e38:
        operand = math.inf if operand > 0 else -math.inf
    return derived(const(operand, working_type(dtype)), dtype)


def alike(name: str, *operands: Any) -> list[Value]:
    """The operands in one type."""
    types = list(map(_natural_type, operands))
    data = [t for t, each in zip(types, operands, strict=True) if t != INDEX and isinstance(each, Value)]
    dtype = data[0] if data else next((t for t in types if t != INDEX), INDEX)
    for its, operand in zip(types, operands, strict=True):
        adapts = BOOL not in (its, dtype) and (its == INDEX or (dtype in FLOATS and not isinstance(operand, Value)))
        if its != dtype and not adapts:
            sign, shown = _SIGNS.get(name, "an operation"), its if isinstance(operand, Value) else repr(operand)
            raise DefinitionError(f"mismatched dtypes: {sign} of {dtype} and {shown}; use kg.cast on one of them")
    return [as_type(operand, dtype) for operand in operands]


def arithmetic(name: str, *operands: Any) -> Value:
    values = alike(name, *operands)
    if (dtype := values[0].dtype) == BOOL:
        raise DefinitionError("mismatched dtypes: a condition is not a number; use kg.where or kg.cast")
    return derived(simplify.make(name, *(value.node for value in values)), dtype, *values)


def real(name: str, *operands: Any) -> Value:
    """An operation that only floats have."""
    values = [as_type(value, "float32") if value.dtype == INDEX else value for value in alike(name, *operands)]
    if values[0].dtype not in FLOATS:
        remedy = "use // or kg.cast" if name == "div" else "use kg.cast"
        raise DefinitionError(f"mismatched dtypes: {_SIGNS.get(name, name)} of {values[0].dtype}; {remedy}")
    return arithmetic(name, *values)


def _divided(name: str, *operands: Any) -> Value:
    a, b = alike(name, *operands)
    if not is_integer(a.dtype):
        raise DefinitionError(f"mismatched dtypes: {_SIGNS[name]} is for integers, not {a.dtype}")
    if a.dtype == INDEX and NO_FACTS.bounds(b.node).low <= 0:
        raise DefinitionError(f"an index can only be divided by what is always positive, not by {b.node}")
    return arithmetic(name, a, b)


def _compared(name: str, *operands: Any) -> Value:
    a, b = alike(name, *operands)
    if a.dtype == BOOL:
        a, b = as_type(a, "int32"), as_type(b, "int32")
    nodes = [a.node, b.node]
    # Data that is compared with a constant may then serve as an index, so the bound is written as an index's is.
    if a.dtype in INTEGERS and name in ("lt", "le") and isinstance(a.node, Const) != isinstance(b.node, Const):
        data, bound, step = (b.node, a.node, 1) if isinstance(a.node, Const) else (a.node, b.node, -1)
        assert isinstance(bound, Const)
        limit, (least, most) = bound.value + step * (name == "lt"), integer_range(a.dtype)
        if least <= limit <= most:
            name, nodes = "ge" if step > 0 else "le", [data, const(limit, a.dtype)]
    return derived(simplify.make(name, *nodes), BOOL, a, b)


def condition(operand: Any) -> Value:
    if (dtype := _natural_type(operand)) != BOOL:
        raise DefinitionError(
            f"mismatched dtypes: {dtype} is not a condition; compare it, and put comparisons in brackets around & and |"
        )
    return as_type(operand, BOOL)


def logic(name: str, *operands: Any) -> Value:
    values = list(map(condition, operands))
    return derived(simplify.make(name, *(value.node for value in values)), BOOL, *values)


def chosen(test: Value, a: Any, b: Any) -> Value:
    a, b = alike("select", a, b)
    return derived(simplify.select(test.node, a.node, b.node), a.dtype, test, a, b)


def _shifted(name: str, value: Value, count: Value) -> Value:
    """As in NumPy, a count that is negative or too large shifts every bit out. In C it would be undefined."""
    last = 8 * size_of(value.dtype) - 1
    low, high = NO_FACTS.bounds(count.node)
    if low >= 0 and high <= last:
        return arithmetic(name, value, count)
    emptied = value >> last if name == "shr" and value.dtype.startswith("i") else 0
    return chosen((count & last) == count, arithmetic(name, value, count & last), emptied)


def _bits_of_indices(name: str, a: Value, b: Value) -> Value:
    """Where it can be, it is arithmetic, which the compiler can reason about."""
    if isinstance(b.node, Const) and (number := b.node.value) >= 0:
        if name in ("shl", "shr") and number < 31:
            return arithmetic("mul" if name == "shl" else "floordiv", a, 2**number)
        if name == "bitand" and not number & (number + 1) and number < 2**30:
            return arithmetic("mod", a, number + 1)
    word = _bitwise(name, as_type(a, "int32"), as_type(b, "int32"))
    return as_type(word, INDEX) if NO_FACTS.bounds(word.node).low > -(2**31) else word


def _bitwise(name: str, *operands: Any) -> Value:
    if name not in ("shl", "shr") and BOOL in map(_natural_type, operands):
        a, b = map(condition, operands)
        return a != b if name == "xor" else logic(name.removeprefix("bit"), a, b)
    a, b = alike(name, *operands)
    if not is_integer(a.dtype):
        hint = "use kg.cast" if name in ("shl", "shr") else "put comparisons in brackets around it"
        raise DefinitionError(f"mismatched dtypes: {_SIGNS[name]} is for integers, not {a.dtype}; {hint}")
    if a.dtype == INDEX:
        return _bits_of_indices(name, a, b)
    return _shifted(name, a, b) if name in ("shl", "shr") else arithmetic(name, a, b)


def _multiplied(base: Value, exponent: float) -> Value:
    """For an exponent that is a multiple of 0.5, and is not 0."""
    if exponent < 0:
        return 1 / _multiplied(base, -exponent)
    if exponent % 1:
        return real("sqrt", base) if exponent == 0.5 else real("sqrt", base) * _multiplied(base, int(exponent))
    if exponent == 1:
        return base
    return base * _multiplied(base, exponent - 1) if exponent % 2 else _multiplied(base * base, exponent // 2)


def _integer_power(base: Value, exponent: Value) -> Value:
    """By squaring. With a negative exponent it is truncated, so it is 0 unless the base is 1 or -1."""
    low, high = NO_FACTS.bounds(exponent.node)
    result, square = as_type(1, base.dtype), base
    for bit in range(max(high, 1).bit_length()):
        result, square = result * chosen((exponent >> bit & 1) == 1, square, 1), square * square
    return result if low >= 0 else chosen((exponent < 0) & (abs(base) != 1), 0, result)


def power(name: str, base: Any, exponent: Any) -> Value:
    known = float(exponent) if isinstance(exponent, numbers.Real) else math.nan
    if 0 < abs(known) <= _MULTIPLIED_POWER and not 2 * known % 1:
        (typed,) = alike(name, base)
        if typed.dtype not in INTEGERS or (known > 0 and not known % 1):
            return _multiplied(typed, known)
    a, b = alike(name, base, exponent)
    return _integer_power(a, b) if a.dtype in INTEGERS else real(name, a, b)


_BINARY: Mapping[str, Callable[..., Value]] = {
    **dict.fromkeys(("add", "sub", "mul"), arithmetic),
    **dict.fromkeys(("floordiv", "mod"), _divided),
    **dict.fromkeys(("lt", "le"), _compared),
    **dict.fromkeys(("bitand", "bitor", "xor", "shl", "shr"), _bitwise),
    "pow": power,
    "div": real,
}

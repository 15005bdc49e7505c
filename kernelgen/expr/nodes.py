"""The nodes of an expression. Equal expressions are one object, so comparing and hashing them costs nothing."""

import functools
import math
import weakref
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from kernelgen.expr.dtypes import BOOL, FLOATS, INDEX, size_of

_ALIVE: "weakref.WeakValueDictionary[tuple[Any, ...], Expr]" = weakref.WeakValueDictionary()
_INFIX = {"add": "+", "sub": "-", "mul": "*", "div": "/", "floordiv": "//", "mod": "%"}
_INFIX |= {"and": "and", "or": "or", "xor": "^", "lt": "<", "le": "<=", "ge": ">=", "eq": "==", "ne": "!="}
_INFIX |= {"bitand": "&", "bitor": "|", "shl": "<<", "shr": ">>"}  # a shift is by fewer bits than its type has


class Buffer(NamedTuple):
    """A tensor, or the memory that holds a part of one."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    scope: str = "global"  # or `shared` by a block's threads, or `local` to one thread
    is_swizzled: bool = False
    lengths: "tuple[Expr, ...]" = ()  # its shape, if that depends on run-time sizes; `shape` is then the largest

    @property
    def actual_shape(self) -> "tuple[Expr, ...]":
        return self.lengths or tuple(map(const, self.shape))

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * size_of(self.dtype)


# Equal expressions are one object, and the passes ask the same of them again and again.
remembered = functools.lru_cache(4096)


class _Shared(type):
    def __call__(cls, *fields: Any) -> Any:
        # As keys, 0.0 and -0.0 are equal and two NaNs are not.
        key = (cls, repr(fields[0]), fields[1]) if cls is Const else (cls, *fields)
        if (node := _ALIVE.get(key)) is None:
            node = _ALIVE[key] = super().__call__(*fields)
        return node


@dataclass(frozen=True, eq=False, repr=False)
class Expr(metaclass=_Shared):
    """An expression node. `+`, `-` and `*` are for indices; `kernelgen.expr.simplify` makes all other operations."""

    dtype: str = field(init=False)
    children: "tuple[Expr, ...]" = field(init=False)
    variables: "frozenset[Var]" = field(init=False)
    buffers: frozenset[Buffer] = field(init=False)  # that it reads
    lanes: int = field(init=False)  # more than 1 for a vector
    rank: int = field(init=False)  # orders terms alike in every process

    def _describe(self, dtype: str, children: "tuple[Expr, ...]", label: object) -> None:
        variables: frozenset[Var] = frozenset()
        buffers: frozenset[Buffer] = frozenset()
        lanes, rank = 1, zlib.crc32(str(label).encode())
        for child in children:
            variables, buffers = variables | child.variables, buffers | child.buffers
            lanes, rank = max(lanes, child.lanes), (rank * 1_000_003 + child.rank) % (2**61 - 1)
        vars(self).update(dtype=dtype, children=children, variables=variables, buffers=buffers, lanes=lanes, rank=rank)

    def __add__(self, other: "Index") -> "Expr":
        return _plus(self, other, 1)

    def __sub__(self, other: "Index") -> "Expr":
        return _plus(self, other, -1)

    def __mul__(self, factor: int) -> "Expr":
        return weighted(((self, factor),))

    def __neg__(self) -> "Expr":
        return self * -1

    def __repr__(self) -> str:
        return _text(self)


Index = Expr | int


@dataclass(frozen=True, eq=False, repr=False)
class Const(Expr):
    """A constant."""

    value: Any
    type: str

    def __post_init__(self) -> None:
        self._describe(self.type, (), self.value)


@dataclass(frozen=True, eq=False, repr=False)
class Var(Expr):
    """An index from 0 to `extent` - 1."""

    name: str
    extent: int

    def __post_init__(self) -> None:
        self._describe(INDEX, (), self.name)
        vars(self).update(variables=frozenset([self]))


@dataclass(frozen=True, eq=False, repr=False)
class Size(Var):
    """A size that a kernel is given when it is called, from `least` to `extent` - 1."""

    least: int


@dataclass(frozen=True, eq=False, repr=False)
class Bounded(Var):
    """An axis whose `length` depends on run-time sizes. `extent` is the most that it can be."""

    length: Expr


class Lane(Var):
    """A variable over a vector's lanes: an expression that holds one is a vector."""

    def __post_init__(self) -> None:
        super().__post_init__()
        vars(self).update(lanes=self.extent)


@dataclass(frozen=True, eq=False, repr=False)
class Sum(Expr):
    """An affine index: terms that are neither sums nor constants, each with its factor, plus a constant."""

    terms: tuple[tuple[Expr, int], ...]
    constant: int

    def __post_init__(self) -> None:
        label = ([factor for _, factor in self.terms], self.constant)
        self._describe(INDEX, tuple(term for term, _ in self.terms), label)


@dataclass(frozen=True, eq=False, repr=False)
class Op(Expr):
    """A named operation on expressions, such as `add` or `select`."""

    name: str
    args: tuple[Expr, ...]
    type: str

    def __post_init__(self) -> None:
        self._describe(self.type, self.args, self.name)
        if self.name.startswith("across_"):  # it reduces the lanes of a vector
            vars(self).update(lanes=1, variables=frozenset(v for v in self.variables if v.lanes == 1))


@dataclass(frozen=True, eq=False, repr=False)
class Load(Expr):
    """A read of a buffer's element. Where `mask` is false, the load touches no memory and gives 0."""

    buffer: Buffer
    indices: tuple[Expr, ...]
    mask: Expr

    def __post_init__(self) -> None:
        self._describe(self.buffer.dtype, (*self.indices, self.mask), self.buffer.name)
        vars(self).update(buffers=self.buffers | {self.buffer})


def const(value: Any, dtype: str = INDEX) -> Const:
    return Const(float(value) if dtype in FLOATS else bool(value) if dtype == BOOL else int(value), dtype)


TRUE, FALSE, ZERO = const(True, BOOL), const(False, BOOL), const(0)


def as_expr(index: Index) -> Expr:
    return Const(index, INDEX) if isinstance(index, int) else index


def length_of(axis: Var) -> Expr:
    return axis.length if isinstance(axis, Bounded) else const(axis.extent)


def axis_of(name: str, extent: int, length: Expr) -> Var:
    return Var(name, extent) if isinstance(length, Const) or extent == 1 else Bounded(name, extent, length)


def buffer_over(name: str, dtype: str, axes: Sequence[Var]) -> Buffer:
    lengths = tuple(map(length_of, axes)) if any(isinstance(axis, Bounded) for axis in axes) else ()
    return Buffer(name, dtype, tuple(axis.extent for axis in axes), lengths=lengths)


def sizes_in(*roots: Expr) -> frozenset[Var]:
    return frozenset(var for root in roots for var in root.variables if isinstance(var, Size))


def load(buffer: Buffer, indices: Iterable[Index]) -> Load:
    return Load(buffer, tuple(map(as_expr, indices)), TRUE)


def terms_of(index: Index) -> tuple[dict[Expr, int], int]:
    """Its terms with their factors, and its constant."""
    if isinstance(index, Sum):
        return dict(index.terms), index.constant
    if isinstance(index, Const):
        return {}, index.value
    return ({}, index) if isinstance(index, int) else ({index: 1}, 0)


def from_terms(terms: Mapping[Expr, int], constant: int = 0) -> Expr:
    kept = [pair for pair in terms.items() if pair[1]]
    if not kept:
        return Const(constant, INDEX)
    if len(kept) == 1 and kept[0][1] == 1 and not constant:
        return kept[0][0]
    return Sum(tuple(sorted(kept, key=lambda pair: (-abs(pair[1]), pair[0].rank))), constant)


def weighted(parts: Iterable[tuple[Index, int]], constant: int = 0) -> Expr:
    """The sum of each part times its weight."""
    total: dict[Expr, int] = {}
    for part, weight in parts:
        terms, offset = terms_of(part)
        constant += offset * weight
        for term, factor in terms.items():
            total[term] = total.get(term, 0) + factor * weight
    return from_terms(total, constant)


@remembered
def _plus(a: Index, b: Index, factor: int) -> Expr:
    return weighted(((a, 1), (b, factor)))


def separate(index: Expr, variables: Iterable[Var]) -> tuple[Expr, Expr]:
    """The terms that hold any of the variables, and the rest with the constant."""
    terms, constant = terms_of(index)
    wanted = frozenset(variables)
    holding = {term: terms.pop(term) for term in list(terms) if term.variables & wanted}
    return from_terms(holding), from_terms(terms, constant)


def stride_of(index: Expr, var: Var) -> int | None:
    """How far the index moves with each step of `var`, or None if that varies."""
    terms, _ = terms_of(index)
    return None if any(var in term.variables and term is not var for term in terms) else terms.get(var, 0)


def is_multiple(index: Expr, unit: int) -> bool:
    terms, constant = terms_of(index)
    return all(number % unit == 0 for number in (*terms.values(), constant))


def operands_of(expr: Expr, name: str) -> tuple[Expr, ...]:
    """Its arguments if it is that operation, and otherwise itself."""
    return expr.args if isinstance(expr, Op) and expr.name == name else (expr,)


def walk(*roots: Expr) -> Iterator[Expr]:
    """Each distinct node once, after its children."""
    seen: set[Expr] = set()
    stack = [(root, False) for root in reversed(roots)]
    while stack:
        node, is_ready = stack.pop()
        if is_ready:
            yield node
        elif node not in seen:
            seen.add(node)
            stack += [(node, True), *((child, False) for child in reversed(node.children))]


def loads_in(*roots: Expr) -> list[Load]:
    return [node for node in walk(*(root for root in roots if root.buffers)) if isinstance(node, Load)]


def sum_text(node: Sum, term_text: Callable[[Expr], str]) -> str:
    """As both Python and C would write it."""
    parts = [(factor, term_text(term) + f" * {abs(factor)}" * (abs(factor) != 1)) for term, factor in node.terms]
    parts += [(node.constant, str(abs(node.constant)))] if node.constant else []
    parts.sort(key=lambda part: part[0] < 0)
    written = "".join(f" {'-' if sign < 0 else '+'} {part}" for sign, part in parts)
    return written[3:] if parts[0][0] > 0 else f"-{written[3:]}"


def _operand(node: Expr) -> str:
    is_compound = isinstance(node, Sum) or (isinstance(node, Op) and node.name in _INFIX)
    return f"({_text(node)})" if is_compound else _text(node)


def _text(node: Expr) -> str:
    """In Python's notation."""
    match node:
        case Const():
            return repr(node.value)
        case Var():
            return node.name if node.lanes == 1 else f"lanes({node.extent})"
        case Sum():
            return sum_text(node, _operand)
        case Load():
            mask = "" if node.mask is TRUE else f" if {_text(node.mask)}"
            return f"{node.buffer.name}[{', '.join(map(_text, node.indices))}{mask}]"
    assert isinstance(node, Op)
    if node.name in _INFIX:
        return f" {_INFIX[node.name]} ".join(map(_text if node.name in ("le", "ge") else _operand, node.args))
    return f"{node.dtype if node.name == 'cast' else node.name}({', '.join(map(_text, node.args))})"

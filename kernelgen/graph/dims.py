"""Sizes of a model's tensors that are known only when it runs.

In a shape, a `Dim` stands where an `int` would, and shapes are still annotated as integers. Arithmetic gives an `int`
wherever the result is the same at all sizes. `==` says whether two are the same expression, and a `Dim` is true, as if
it were not 0. An order such as `<` gives a `bool` if the ranges settle it, and otherwise a condition for `kg.where` or
`require`. Where an operator needs two sizes to agree, `equated` makes that a requirement on the model's inputs.
"""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from kernelgen.compute.evaluator import values_of
from kernelgen.compute.value import Value
from kernelgen.errors import DefinitionError
from kernelgen.expr import lengths, simplify
from kernelgen.expr.conditions import all_of, at_most, equal
from kernelgen.expr.division import floordiv
from kernelgen.expr.dtypes import BOOL, INDEX
from kernelgen.expr.facts import NO_FACTS, Facts
from kernelgen.expr.nodes import FALSE, TRUE, Const, Expr, Op, Size, Var, const, walk

_TRIED_POINTS = 1 << 17


@dataclass
class Assumptions:
    """What is known of the sizes while operators are defined, and what those turn out to need."""

    facts: Facts = NO_FACTS
    required: dict[Expr, None] = field(default_factory=dict)
    shrinkable: frozenset[Var] = frozenset()  # the sizes whose limits nobody chose
    too_large: frozenset[Var] = frozenset()  # the sizes of a tensor that would have too many elements


_CURRENT = ContextVar[Assumptions]("assumptions")


def assumptions() -> Assumptions:
    return _CURRENT.get(None) or Assumptions()


@contextlib.contextmanager
def assuming(conditions: Sequence[Expr]) -> Iterator[Assumptions]:
    token = _CURRENT.set(Assumptions(NO_FACTS.assuming(all_of(conditions))))
    try:
        yield _CURRENT.get()
    finally:
        _CURRENT.reset(token)


def values_in_range(size: Var) -> Any:
    low, high = NO_FACTS.bounds(size)
    return np.arange(low, high + 1)


@functools.lru_cache(4096)
def settled(condition: Expr) -> Expr:
    """Intervals say little about divisions, so a condition on few sizes is tried at all of them."""
    sizes = list(condition.variables)
    if not sizes or math.prod(NO_FACTS.bounds(size).size for size in sizes) > _TRIED_POINTS:
        return condition
    with np.errstate(all="ignore"):
        holds = values_of(condition, dict(zip(sizes, np.ix_(*map(values_in_range, sizes)), strict=True)), {})
    return TRUE if holds.all() else condition if holds.any() else FALSE


class Undecided(Value):
    """A condition that holds at some sizes only."""

    def __bool__(self) -> bool:
        raise DefinitionError(f"it depends on whether {self.node}, which --dim must settle by a narrower range")


def _decided(condition: Expr) -> Any:
    condition = settled(simplify.simplify(condition, assumptions().facts))
    return condition.value if isinstance(condition, Const) else Undecided(condition, BOOL)


def is_size(given: Any) -> bool:
    return isinstance(given, Dim | int | np.integer)


def node_of(size: Any) -> Expr:
    return size.node if isinstance(size, Value) else size if isinstance(size, Expr) else const(size)


@functools.lru_cache(4096)
def _canonical(node: Expr) -> Expr:
    """Strides, pads and crops of one size mostly come to `a * ((size + b) // c) + d`, whose bounds are exact."""
    (size, *others) = node.variables or [node]
    if (
        others
        or not isinstance(size, Size)
        or size.extent > _TRIED_POINTS
        or not any(isinstance(its, Op) for its in walk(node))
    ):
        return node
    every = values_in_range(size)
    with np.errstate(all="ignore"):
        values = values_of(node, {size: every}, {})
    places = np.flatnonzero(rises := np.diff(values))
    if len(places) < 2:
        return node if len(places) else const(values[0])
    run = int(places[1] - places[0])
    offset, rise = int(-every[places[0] + 1] % run), int(rises[places[0]])
    rest = values - rise * ((every + offset) // run)
    return floordiv(size + offset, run) * rise + int(rest[0]) if (rest == rest[0]).all() else node


def dim(size: Any) -> Any:
    """An `int` or a `Dim`, from an expression of run-time sizes."""
    low, high = NO_FACTS.bounds(node := _canonical(node_of(size)))
    return low if low == high else Dim(node, INDEX)


def most(size: int) -> int:
    return NO_FACTS.bounds(size.node).high if isinstance(size, Dim) else size


def is_fixed(*sizes: Any) -> bool:
    return not any(isinstance(size, Dim) for size in sizes)


def _quotient(a: Expr, b: Expr) -> Expr:
    """Where the divisor is 0, the tensors in question are empty, and any result will do."""
    top, bottom = lengths.cancelled(a, b)
    return lengths.quotient(top, simplify.maximum(bottom, 1))


def _remainder(a: Expr, b: Expr) -> Expr:
    if lengths.cancelled(a, b)[1] is const(1):
        return const(0)
    return (
        simplify.make("mod", a, b) if isinstance(b, Const) and b.value > 0 else a - lengths.product(_quotient(a, b), b)
    )


def _methods(name: str, reflected: str, function: Callable[[Expr, Expr], Any]) -> Any:
    """With an index or with data, a `Dim` is any other expression."""

    def method(own: str, order: int) -> Callable[["Dim", Any], Any]:
        def apply(self: "Dim", other: Any) -> Any:
            if not is_size(other):
                return getattr(Value, f"__{own}__")(self, other)
            return function(*(self.node, node_of(other))[::order])

        return apply

    return method(name, 1), method(reflected, -1)


class Dim(Value):
    """A size that follows a model's symbolic dimensions."""

    __add__, __radd__ = _methods("add", "radd", lambda a, b: dim(a + b))
    __sub__, __rsub__ = _methods("sub", "rsub", lambda a, b: dim(a - b))
    __mul__, __rmul__ = _methods("mul", "rmul", lambda a, b: dim(lengths.product(a, b)))
    __floordiv__, __rfloordiv__ = _methods("floordiv", "rfloordiv", lambda a, b: dim(_quotient(a, b)))
    __mod__, __rmod__ = _methods("mod", "rmod", lambda a, b: dim(_remainder(a, b)))
    __lt__, __gt__ = _methods("lt", "gt", lambda a, b: _decided(at_most(a, b - 1)))
    __le__, __ge__ = _methods("le", "ge", lambda a, b: _decided(at_most(a, b)))

    def __neg__(self) -> Any:
        return dim(-self.node)

    def __eq__(self, other: Any) -> Any:
        return Value.__eq__(self, other) if type(other) is Value else isinstance(other, Dim) and other.node is self.node

    def __ne__(self, other: Any) -> Any:
        return Value.__ne__(self, other) if type(other) is Value else not self == other

    def __hash__(self) -> int:
        return hash(self.node)

    def __bool__(self) -> bool:
        return True


def are_equal(a: int, b: int) -> Any:
    """A `bool`, or a condition."""
    difference = node_of(a) - node_of(b)
    return not lengths.expanded(difference) or _decided(equal(difference, 0))


def require(condition: Any) -> bool:
    """Whether it can hold. If it holds at some sizes only, the model accepts just those."""
    if not isinstance(condition, Undecided):
        return bool(condition)
    assumptions().required[condition.node] = None
    return True


def equated(*sizes: int) -> int | None:
    """The simplest of sizes that must be equal, or None if they never are."""
    if len(set(sizes)) == 1:
        return sizes[0]
    simplest = min(sizes, key=lambda size: (not is_fixed(size), sum(1 for _ in walk(node_of(size)))))
    return simplest if all(require(are_equal(size, simplest)) for size in sizes) else None


def equated_shape(*shapes: Sequence[int]) -> tuple[int, ...] | None:
    if len(set(map(len, shapes))) > 1:
        return None
    sizes = [equated(*each) for each in zip(*shapes, strict=True)]
    return None if None in sizes else tuple(size for size in sizes if size is not None)


def choice(condition: Any, a: int, b: int) -> Any:
    if not isinstance(condition, Undecided):
        return a if condition else b
    return dim(simplify.select(condition.node, node_of(a), node_of(b)))


def _extreme(name: str, a: int, b: int) -> Any:
    is_first, is_second = (a <= b, b <= a) if name == "min" else (b <= a, a <= b)
    return a if is_first is True else b if is_second is True else dim(simplify.make(name, node_of(a), node_of(b)))


def smaller(a: int, b: int) -> Any:
    return _extreme("min", a, b)


def larger(a: int, b: int) -> Any:
    return _extreme("max", a, b)


def divisor(size: int) -> Any:
    """For an index to be divided by. A size of 0 leaves no index to divide."""
    return dim(simplify.maximum(node_of(size), 1))


def stored_shape(shape: Sequence[int]) -> tuple[int, ...]:
    """For `kg.compute`, which takes no rank of 0, and no length that it cannot show not to be negative."""
    return tuple(size if is_fixed(size) else dim(simplify.maximum(node_of(size), 0)) for size in shape) or (1,)


@dataclass(frozen=True)
class Ratio:
    """A fraction of sizes, in its lowest terms as far as their factors show."""

    numerator: int
    denominator: int = 1

    @staticmethod
    def of(numerator: int, denominator: int) -> "Ratio":
        return Ratio(*map(dim, lengths.cancelled(node_of(numerator), node_of(denominator))))

    def __add__(self, other: "Ratio") -> "Ratio":
        scale = Ratio.of(self.denominator, other.denominator)
        total = self.numerator * scale.denominator + other.numerator * scale.numerator
        return Ratio.of(total, self.denominator * scale.denominator)

    def __sub__(self, other: "Ratio") -> "Ratio":
        return self + Ratio(-other.numerator, other.denominator)

    def __mul__(self, other: "Ratio") -> "Ratio":
        return Ratio.of(self.numerator * other.numerator, self.denominator * other.denominator)

    def __truediv__(self, other: "Ratio") -> "Ratio":
        return self * Ratio(other.denominator, other.numerator)

    def __lt__(self, other: "Ratio") -> bool:
        return self.numerator * other.denominator < other.numerator * self.denominator

    def floor(self) -> int:
        return self.numerator // self.denominator

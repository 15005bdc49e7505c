"""An operator as a plain value, and as the JSON in which it travels to the workers."""

import json
import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import Any

from kernelgen.expr.nodes import Bounded, Buffer, Const, Expr, Load, Op, Size, Sum, Var, length_of, walk

SIZE_PREFIX = "size_"
REDUCERS = ("add", "max", "min")


def is_carried(expr: Expr) -> bool:
    """Whether it depends on the previous element of a scan."""
    return any(isinstance(node, Op) and node.name == "previous" for node in walk(expr))


@dataclass(frozen=True)
class Formula:
    """`buffer[axes] = body`, or the reduction of `body` over `reduce_axes` by `add`, `max` or `min`.

    With the reducer `scan`, the body holds `previous(initial, axis)`: the element before this one along that axis.
    With `rank`, it is `ranked(key, axis)`: along that axis lie the indices of the largest keys, from the largest on.
    With `online`, which only a schedule makes, it sums `rescaled(part, shift)`: part * exp(shift - the largest shift).
    """

    buffer: Buffer
    axes: tuple[Var, ...]
    body: Expr
    reducer: str | None = None
    reduce_axes: tuple[Var, ...] = ()

    @property
    def is_reduction(self) -> bool:
        """Whether its terms can be combined in any order."""
        return self.reducer in REDUCERS

    @property
    def is_ordered(self) -> bool:
        """Whether its elements along one axis are computed together, in order."""
        return self.reducer in ("scan", "rank")

    @property
    def ordering(self) -> Op:
        """Its `previous` or its `ranked`."""
        return next(node for node in walk(self.body) if isinstance(node, Op) and node.name in ("previous", "ranked"))

    @property
    def ordered_axis(self) -> Var:
        axis = self.ordering.args[1]  # once a size has been fixed at 1, it may be a constant
        return axis if isinstance(axis, Var) else next(each for each in self.axes if each.extent == 1)

    @property
    def running_term(self) -> Expr | None:
        """Of a scan that is a running sum, maximum or minimum, and so can be taken in parts."""
        body, previous = self.body, self.ordering
        if not isinstance(body, Op) or body.name not in REDUCERS or previous not in body.args:
            return None
        return None if is_carried(term := body.args[body.args[0] is previous]) else term


@dataclass(frozen=True)
class Argument:
    """An input or an output of an operator."""

    buffer: Buffer
    dtype: str  # the buffer's, but a `bool` is kept in a uint8
    is_output: bool
    range: tuple[float, float] | None = None  # of an input's random data
    values: tuple[float, ...] | None = None  # or what that is drawn from


@dataclass(frozen=True)
class Operator:
    """A compute definition: arguments, and formulas in dependency order. Tensors' names are unique identifiers."""

    arguments: tuple[Argument, ...]
    formulas: tuple[Formula, ...]
    sizes: tuple[Size, ...] = ()  # which its kernel takes after the arguments
    allows_tf32: bool = False  # whether tensor cores may round the factors of a float32 product to 11 bits

    def to_json(self) -> str:
        roots = [root for each in self.formulas for root in (*each.axes, *each.reduce_axes, each.body)]
        lengths = [length_of(root) for root in roots if isinstance(root, Bounded)]
        buffers = [*(each.buffer for each in self.arguments), *(each.buffer for each in self.formulas)]
        lengths += [length for buffer in buffers for length in buffer.lengths]
        numbers = {node: number for number, node in enumerate(walk(*self.sizes, *lengths, *roots))}

        def encode(value: Any) -> Any:
            if isinstance(value, Expr):
                return {"node": numbers[value]}
            if isinstance(value, Buffer):
                return {"buffer": list(map(encode, value if value.lengths else value[:-1]))}
            return list(map(encode, value)) if isinstance(value, tuple) else value

        def record(value: Any) -> list[Any]:
            return [type(value).__name__, *(encode(getattr(value, name)) for name in value.__match_args__)]

        parts = [list(map(record, part)) for part in (numbers, self.arguments, self.formulas)]
        return json.dumps([*parts, *map(encode, self.sizes), *["tf32"] * self.allows_tf32])

    @staticmethod
    def from_json(text: str) -> "Operator":
        kinds = {kind.__name__: kind for kind in (Const, Var, Size, Bounded, Sum, Op, Load, Argument, Formula)}
        nodes: list[Expr] = []

        def decode(value: Any) -> Any:
            if isinstance(value, dict):
                return nodes[value["node"]] if "node" in value else Buffer(*decode(value["buffer"]))
            return tuple(map(decode, value)) if isinstance(value, list) else value

        def revive(record: list[Any]) -> Any:
            return kinds[record[0]](*decode(record[1:]))

        listed, arguments, formulas, *more = json.loads(text)
        nodes.extend(map(revive, listed))
        sizes = decode([each for each in more if each != "tf32"])
        return Operator(tuple(map(revive, arguments)), tuple(map(revive, formulas)), sizes, "tf32" in more)


def size_arguments(sizes: Iterable[Size]) -> dict[str, Size]:
    """By their names as a kernel's arguments, which no tensor can have."""
    return {SIZE_PREFIX + size.name: size for size in sizes}


def identifier(name: str, fallback: str) -> str:
    """As much of a user's name as any language takes."""
    word = re.sub(r"[^A-Za-z0-9]+", "_", name)[:60].strip("_")
    return word if word[:1].isalpha() else fallback + word


def unused(name: str, taken: Collection[str]) -> str:
    number, candidate = 1, name
    while candidate in taken:
        candidate = f"{name}{'_' * name[-1].isdigit()}{(number := number + 1)}"
    return candidate

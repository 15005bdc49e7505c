"""The tree that picks a binary for each shape of a range."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

Box = Mapping[str, tuple[int, int]]  # each variable's least and greatest value
Sizes = Mapping[str, int]
Leaf = tuple[int, ...]  # the numbers of binaries, of which the first that takes the shape serves it


@dataclass(frozen=True)
class Split:
    """A test of one variable."""

    variable: str
    at_most: int
    then: "Node"
    otherwise: "Node"

    def boxes(self, box: Box) -> tuple[Box, Box]:
        low, high = box[self.variable]
        return {**box, self.variable: (low, self.at_most)}, {**box, self.variable: (self.at_most + 1, high)}


Node = Split | Leaf


def holds(box: Box, shape: Mapping[str, Any]) -> bool:
    return all(low <= shape[name] <= high for name, (low, high) in box.items())


def box_text(box: Box) -> str:
    return ",".join(f"{name}={low}" + f"..{high}" * (high != low) for name, (low, high) in box.items())


def leaf_at(node: Node, shape: Sizes) -> Leaf:
    while isinstance(node, Split):
        node = node.then if shape[node.variable] <= node.at_most else node.otherwise
    return node


def leaves(node: Node, box: Box) -> Iterator[tuple[Leaf, Box]]:
    if isinstance(node, Split):
        for child, part in zip((node.then, node.otherwise), node.boxes(box), strict=True):
            yield from leaves(child, part)
    else:
        yield node, box


def renumbered(node: Node, numbers: Mapping[int, int]) -> Node:
    if isinstance(node, Split):
        return Split(node.variable, node.at_most, renumbered(node.then, numbers), renumbered(node.otherwise, numbers))
    return tuple(numbers[each] for each in node)


def as_json(node: Node) -> Any:
    if isinstance(node, Split):
        return {
            "if": node.variable,
            "at_most": node.at_most,
            "then": as_json(node.then),
            "else": as_json(node.otherwise),
        }
    return list(node)


def from_json(stored: Any) -> Node:
    if isinstance(stored, Mapping):
        return Split(stored["if"], int(stored["at_most"]), from_json(stored["then"]), from_json(stored["else"]))
    return tuple(map(int, stored))

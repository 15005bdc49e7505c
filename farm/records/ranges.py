"""What serves a range of shapes: a few binaries, the formulas that fit each to a shape, and a tree to choose by."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from farm.records.candidate import Candidate, Shape
from farm.records.data_sets import Coverage
from farm.records.decision_tree import Box, Node, Sizes
from farm.records.job import Build
from farm.records.measurement import Trial

WHEN = "when"  # the last step of the path to a launch's condition


@dataclass(frozen=True)
class Sizing:
    """How one binary is called at any shape. Its expressions have no names but the dynamic variables.

    Each of the `formulas` stands under the path to its number in a build, such as `launches/0/geometry/grid/0`.
    """

    formulas: Mapping[str, str]
    requires: Sequence[str] = ()  # of a shape: the config's constraints, and that each number is a usable one
    only: Sequence[Sizes] | None = None  # the shapes that it may serve, if it has failed at another

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> "Sizing":
        return cls(dict(stored["formulas"]), list(stored["requires"]), stored["only"])


@dataclass(frozen=True)
class RangeBinary:
    """A build with all of its launches, its trial at one shape, and the shapes at which it was checked."""

    build: Build
    sizing: Sizing
    trial: Trial
    timed_at: Shape
    coverage: Coverage  # at that shape
    checked_at: Sequence[Sizes]
    failures: Mapping[str, str] = field(default_factory=dict)  # the error, by the shape's text


@dataclass(frozen=True)
class RangeTree:
    """The tree of one device type, for one value of each of the other shape variables."""

    dynamic: Box
    shape: Shape  # the other variables
    root: Node


@dataclass(frozen=True)
class RangeResult:
    """What tuning a range comes to."""

    tree: RangeTree
    binaries: Sequence[RangeBinary]
    expected_loss: float | None  # None: too few shapes were measured to hold any out
    held_out: Sequence[Sizes]
    traps: Sequence[Sizes]  # the shapes at which any binary has failed, where those of later trees are checked too
    unsound: Sequence[Candidate]  # those that failed there. A check leaves no trial to tell of it
    constraints: Sequence[str]  # the spec's, which are no part of the kernel's version
    is_whole: bool  # whether no shape was found that the constraints allow and no binary serves

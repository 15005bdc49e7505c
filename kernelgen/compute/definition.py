"""The graph of tensors that a user's formulas build: each tensor's definition, and the reads that link them."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from kernelgen.compute.operator import Formula
from kernelgen.expr.nodes import Buffer, Load


@dataclass(frozen=True, eq=False)
class TensorDefinition:
    """A tensor's type and formula. `Tensor` adds the indexing that users write."""

    name: str
    shape: tuple[Any, ...]  # integers, and expressions of run-time sizes
    dtype: str
    buffer: Buffer
    formula: Formula | None = None
    reads: "Mapping[Load, Read]" = field(default_factory=dict)
    range: tuple[float, float] | None = None
    values: tuple[float, ...] | None = None
    is_implicit: bool = False  # it holds a reduction that stands within a formula

    def __repr__(self) -> str:
        return f"the tensor {self.name!r}"


@dataclass(frozen=True, eq=False)
class Read:
    """A formula's read of a tensor, with the file and line where the user wrote the read."""

    tensor: TensorDefinition
    place: tuple[str, int] | None  # None if its indices need no proof


def given_name(unique: str) -> str:
    return unique.rpartition("#")[0]

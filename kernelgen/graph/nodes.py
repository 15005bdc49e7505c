"""A model as a plain value, with every shape known, as numbers or in terms of its symbolic dimensions."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy.typing as npt

from kernelgen.errors import CompilerError
from kernelgen.expr.nodes import Expr


class ModelError(CompilerError):
    """The model is damaged, ill-formed, or beyond what the compiler supports."""


class Type(NamedTuple):
    """A tensor's shape and dtype."""

    shape: tuple[int, ...]  # it may have no dimensions, or one of size 0. A size may be a `dims.Dim`
    dtype: str


@dataclass(frozen=True)
class Node:
    """One operator of a model. An input or output named "" is omitted. An `opset` of 0 stands for the newest."""

    name: str
    op: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    attributes: Mapping[str, Any]
    domain: str = ""
    opset: int = 0

    def __str__(self) -> str:
        return f"the node {self.name!r} ({self.op})"


@dataclass(frozen=True)
class Graph:
    """A model's nodes in dependency order. An output may be a constant or an input, and may be listed twice."""

    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    nodes: tuple[Node, ...]
    types: Mapping[str, Type]
    constants: Mapping[str, npt.NDArray[Any]]
    # By the output of each node that takes indices from data, and then by those: the sizes of the axes that they index.
    # If there are several, the indices have one for each along their last axis.
    indexed: Mapping[str, Mapping[str, tuple[int, ...]]] = field(default_factory=dict)
    # The small tensors of whole numbers that follow from symbolic dimensions alone, as arrays of numbers and `Dim`s.
    symbolic: Mapping[str, npt.NDArray[Any]] = field(default_factory=dict)
    conditions: tuple[Expr, ...] = ()  # that the symbolic dimensions meet

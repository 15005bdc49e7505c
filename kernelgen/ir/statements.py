"""The statements of the loop IR. All are immutable."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

from kernelgen.expr.nodes import FALSE, TRUE, ZERO, Buffer, Expr, Load, Size, Var, const
from kernelgen.machine import Machine

BLOCK_AXES = ("blockIdx.x", "blockIdx.y", "blockIdx.z")
THREAD_AXES = ("threadIdx.x", "threadIdx.y", "threadIdx.z")
GPU_AXES = (*BLOCK_AXES, *THREAD_AXES)
WARP, WARPGROUP = 32, 128  # threads


class Slot(NamedTuple):
    """A statement's place in a pipelined loop."""

    stage: int
    order: int
    asynchronous: bool = False


@dataclass(frozen=True)
class Store:
    """A write of one element, or of one vector."""

    target: Load  # where its mask is false, nothing is stored
    value: Expr


@dataclass(frozen=True)
class Call:
    """A call of a target's intrinsic, which reads through any `address` among `args` and writes through `writes`."""

    name: str
    args: tuple[Expr, ...] = ()
    writes: tuple[Load, ...] = ()


@dataclass(frozen=True)
class Seq:
    """Statements that run in order."""

    parts: "tuple[Stmt, ...]"


@dataclass(frozen=True)
class For:
    """A loop from `start` up to but not including `stop`, both within the variable's range."""

    var: Var
    start: Expr
    stop: Expr
    body: "Stmt"
    kind: str = "serial"  # or unrolled, vector, parallel, vthread, or one of GPU_AXES
    unroll: int = 1  # iterations at a time, of a serial loop
    partitioned: bool = False  # these two ask for a pass, which clears them
    pipelined: bool = False


@dataclass(frozen=True)
class If:
    """A branch, whose condition reads no memory."""

    condition: Expr
    body: "Stmt"
    otherwise: "Stmt" = Seq(())


@dataclass(frozen=True)
class Allocate:
    """A buffer that exists while the body runs."""

    buffer: Buffer
    body: "Stmt"


@dataclass(frozen=True)
class Block:
    """What computes a stage's tensor, or a part of it. Within it, each element belongs to one thread."""

    name: str
    body: "Stmt"


@dataclass(frozen=True)
class Attr:
    """An annotation. Keys: `team` (threads), `slots` and `part` (of a pipeline), `asynchronous` and `bytes`.

    On sm_90 also `cluster` (an axis), `ring` (slots) and `alternates`, and `warpgroups` once a ring has its mbarriers.
    """

    key: str
    value: Any
    body: "Stmt"


Stmt = Store | Call | Seq | For | If | Allocate | Block | Attr
NOTHING = Seq(())


@dataclass(frozen=True)
class Program:
    """An operator as loop IR. On a GPU each top loop is a kernel, and allocations around those are scratch memory."""

    arguments: tuple[Buffer, ...]
    body: Stmt
    machine: Machine
    sizes: tuple[Size, ...] = ()  # which it is given at run time

    def with_body(self, body: Stmt) -> "Program":
        return Program(self.arguments, body, self.machine, self.sizes)


def parts_of(statement: Stmt) -> tuple[Stmt, ...]:
    return statement.parts if isinstance(statement, Seq) else (statement,)


def seq(statements: Iterable[Stmt]) -> Stmt:
    parts = tuple(part for statement in statements for part in parts_of(statement))
    return parts[0] if len(parts) == 1 else Seq(parts)


def when(condition: Expr, body: Stmt) -> Stmt:
    return body if condition is TRUE else NOTHING if condition is FALSE else If(condition, body)


def guarded(statement: Stmt) -> tuple[Stmt, Expr]:
    """What `when` would make it from."""
    is_guard = isinstance(statement, If) and statement.otherwise == NOTHING
    return (statement.body, statement.condition) if is_guard and isinstance(statement, If) else (statement, TRUE)


def loop_over(var: Var, body: Stmt, kind: str = "serial") -> For:
    return For(var, ZERO, const(var.extent), body, kind)


def allocating(buffers: Iterable[Buffer], body: Stmt) -> Stmt:
    for buffer in reversed(list(buffers)):
        body = Allocate(buffer, body)
    return body


def allocations_of(statement: Stmt) -> tuple[list[Buffer], Stmt]:
    """The buffers that it begins by allocating, and what follows."""
    buffers = []
    while isinstance(statement, Allocate):
        buffers.append(statement.buffer)
        statement = statement.body
    return buffers, statement

"""What valid IR is."""

from kernelgen.expr.dtypes import BOOL, INDEX
from kernelgen.expr.nodes import Buffer, Load, Op, Var, walk
from kernelgen.ir.statements import Allocate, For, If, Program, Stmt, Store
from kernelgen.ir.walk import children, expressions


class InvalidIRError(AssertionError):
    """The IR is malformed: a pass is at fault, not the user."""


def _require(holds: object, what: str, culprit: object) -> None:
    if not holds:
        raise InvalidIRError(f"{what}: {culprit}")


def _verify(statement: Stmt, known: frozenset[Var | Buffer]) -> None:
    for node in walk(*expressions(statement)):
        if isinstance(node, Var):
            _require(node in known or node.lanes > 1, "no loop binds the variable", node)
        elif isinstance(node, Load):
            _require(node.buffer in known, "the buffer is not allocated", node)
            _require([at.dtype for at in node.indices] == [INDEX] * len(node.buffer.shape), "wrong indices", node)
            _require(node.mask.dtype == BOOL, "the mask is not a condition", node)
        elif isinstance(node, Op) and node.name in ("add", "sub", "mul", "div", "min", "max", "select"):
            _require({arg.dtype for arg in node.args[node.name == "select" :]} == {node.dtype}, "mixed types", node)
        _require(
            {child.lanes for child in node.children} <= {1, max((c.lanes for c in node.children), default=1)},
            "mixed lanes",
            node,
        )
    match statement:
        case Store(target, value):
            _require(target.dtype == value.dtype and value.lanes in (1, target.lanes), "the value does not fit", target)
        case If(condition):
            _require(condition.dtype == BOOL and condition.lanes == 1 and not condition.buffers, "bad test", condition)
        case For(new) | Allocate(new):
            _require(new not in known, "it is bound within itself", new)
            known |= {new}
    for child in children(statement):
        _verify(child, known)


def verify(program: Program) -> None:
    _verify(program.body, frozenset([*program.arguments, *program.sizes]))

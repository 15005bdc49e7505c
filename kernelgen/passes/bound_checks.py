"""Checks every access as the kernel runs. A failure names the buffer and the index, and ends the kernel."""

from kernelgen.expr.conditions import all_of, at_most
from kernelgen.expr.dtypes import INDEX
from kernelgen.expr.nodes import Const, Expr, Load, Op
from kernelgen.expr.simplify import make, replace_loads
from kernelgen.ir.statements import Call, Program, Stmt, seq, when
from kernelgen.ir.walk import map_children, map_own_expressions


def _checked_index(element: Load, index: Expr) -> Expr:
    """The index itself. Only the lanes of the mask are checked."""
    buffer = element.buffer
    return Op("checked", (index, element.mask, buffer.actual_shape[0], Const(buffer.name, "text")), INDEX)


def _checked(element: Load) -> Load:
    return Load(element.buffer, (_checked_index(element, element.indices[0]),), element.mask)


def _visit(statement: Stmt) -> Stmt:
    match statement:
        case Call("transpose", (Op("address", (Load() as corner,)), stride, rows, columns)):
            ends = (corner.indices[0], corner.indices[0] + make("mul", rows - 1, stride) + columns - 1)
            checks = seq(Call("evaluate", (_checked_index(corner, end),)) for end in ends)
            return seq([when(all_of([at_most(1, rows), at_most(1, columns)]), checks), statement])
        case Call("wait" | "prefetch"):  # these touch no element
            return statement
    return map_children(map_own_expressions(statement, lambda expr: replace_loads(expr, _checked)), _visit)


def check_bounds(program: Program) -> Program:
    return program.with_body(_visit(program.body))

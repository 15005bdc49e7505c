"""What the caller of a kernel with run-time sizes must work out from them: grids and scratch memory."""

import math
from collections.abc import Callable, Sequence

from kernelgen.expr.conditions import excess
from kernelgen.expr.dtypes import size_of
from kernelgen.expr.nodes import Buffer, Const, Expr, Op, Size, Sum, Var, sizes_in, sum_text, terms_of, walk
from kernelgen.ir.statements import Program
from kernelgen.ir.walk import expressions, statements
from kernelgen.printers.source import Sizing

_SIGNS = {"mul": "*", "floordiv": "//", "quotient": "//", "mod": "%", "remainder": "%", "and": "and", "or": "or"}
_SIGNS |= {"le": "<=", "ge": ">=", "eq": "==", "ne": "!="}


def size_text(length: Expr, name_of: Callable[[Var], str] = lambda size: size.name) -> str:
    """In Python's notation."""

    def operand(node: Expr) -> str:
        return f"({size_text(node, name_of)})" if node.children else size_text(node, name_of)

    match length:
        case Var():
            return name_of(length)
        case Sum():
            return sum_text(length, operand)
        case Op("select", (test, a, b)):
            return f"{operand(a)} if {operand(test)} else {operand(b)}"
        case Op("min" | "max"):
            return f"{length.name}({', '.join(map(operand, length.args))})"
        case Op():
            return f" {_SIGNS[length.name]} ".join(map(operand, length.args))
    return str(length)


def bytes_of(flat: Buffer) -> Expr:
    return flat.actual_shape[0] * size_of(flat.dtype)


def _tiles(program: Program) -> tuple[int, ...]:
    """The divisors of the sizes, and the strides of the indices that are compared with them."""
    found = set()
    for node in walk(*(expr for each in statements(program.body) for expr in expressions(each) if sizes_in(expr))):
        match node:
            case Op("floordiv" | "quotient", (dividend, Const(divisor))) if sizes_in(dividend):
                found.add(divisor)
            case _ if sizes_in(node) and (over := excess(node)) is not None:
                terms = terms_of(over)[0]
                unit = math.gcd(*(factor for term, factor in terms.items() if isinstance(term, Size))) or 1
                found.update(abs(factor) // unit for factor in terms.values())
    return tuple(sorted(found - {0, 1}))


def sizing_of(program: Program, grids: Sequence[Sequence[Expr]], scratch: Sequence[Buffer]) -> Sizing | None:
    if not program.sizes:
        return None
    nbytes = {buffer.name: size_text(bytes_of(buffer)) for buffer in scratch}
    return Sizing(tuple(tuple(map(size_text, grid)) for grid in grids), nbytes, _tiles(program))

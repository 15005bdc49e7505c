"""Where the dividend cannot be negative, C's own division will do for floor division."""

from kernelgen.expr.dtypes import INDEX
from kernelgen.expr.facts import Facts
from kernelgen.expr.nodes import Expr, Load, Op, Sum
from kernelgen.ir.statements import Program, Stmt
from kernelgen.ir.walk import map_own_expressions, map_with_facts

_TRUNCATING = {"floordiv": "quotient", "mod": "remainder"}


def _truncated(node: Expr, facts: Facts, done: dict[Expr, Expr]) -> Expr:
    """It simplifies nothing, since the simplifier knows only floor division."""
    if node.children and node not in done:
        children = tuple(_truncated(child, facts, done) for child in node.children)
        match node:
            case Op("floordiv" | "mod") if node.dtype == INDEX and facts.bounds(node.args[0]).low >= 0:
                done[node] = Op(_TRUNCATING[node.name], children, INDEX)
            case _ if children == node.children:
                done[node] = node
            case Op():
                done[node] = Op(node.name, children, node.dtype)
            case Load():
                done[node] = Load(node.buffer, children[:-1], children[-1])
            case Sum():
                done[node] = Sum(tuple(zip(children, (factor for _, factor in node.terms), strict=True)), node.constant)
    return done.get(node, node)


def _visit(statement: Stmt, facts: Facts) -> Stmt:
    return map_own_expressions(map_with_facts(statement, facts, _visit), lambda expr: _truncated(expr, facts, {}))


def truncate_divisions(program: Program) -> Program:
    return program.with_body(_visit(program.body, Facts()))

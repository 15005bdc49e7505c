"""A vector's load at a clamped, mirrored or wrapped index becomes a choice among plain loads, and not a gather."""

from kernelgen.expr.conditions import all_of, at_most, below
from kernelgen.expr.facts import NO_FACTS
from kernelgen.expr.nodes import Const, Expr, Load, Op, Var, stride_of, walk
from kernelgen.expr.simplify import make, replace_loads, replaced, select
from kernelgen.ir.statements import For, Program, Stmt, Store
from kernelgen.ir.walk import map_children

_MOST_CHOICES = 3  # operations in the indices of one load


def _cases(node: Op) -> list[tuple[Expr, Expr]] | None:
    """Conditions with the values that it then has. The first that holds counts."""
    match node:
        case Op("min" | "max", (a, *others)):
            b = make(node.name, *others)
            return [(at_most(a, b) if node.name == "min" else at_most(b, a), a), (all_of([]), b)]
        case Op("select", (test, a, b)):
            return [(test, a), (all_of([]), b)]
        case Op("mod", (inner, Const(size))):
            low, high = (end // size for end in NO_FACTS.bounds(inner))
            return (
                [(below(inner, (turn + 1) * size), inner - turn * size) for turn in range(low, high + 1)]
                if high - low < 3
                else None
            )
    return None


def _unfolded(element: Load, var: Var) -> Expr:
    bent = [
        node
        for node in walk(*element.indices)
        if isinstance(node, Op) and node.dtype == "index" and var in node.variables
    ]
    if not bent or len(bent) > _MOST_CHOICES or element.buffers != {element.buffer} or not all(map(_cases, bent)):
        return element
    if any(stride_of(arg, var) not in (0, 1, -1) for arg in bent[0].args if arg.dtype == "index"):
        return element
    result: Expr | None = None
    for test, value in reversed(_cases(bent[0]) or []):
        side = replaced(element, {bent[0]: value})
        assert isinstance(side, Load)
        result = _unfolded(side, var) if result is None else select(test, _unfolded(side, var), result)
    return result or element


def _visit(statement: Stmt, var: Var | None) -> Stmt:
    if isinstance(statement, Store) and var is not None:
        own, lane = statement.target.buffer, var
        return Store(
            statement.target,
            replace_loads(statement.value, lambda its: its if its.buffer == own else _unfolded(its, lane)),
        )
    var = statement.var if isinstance(statement, For) and statement.kind == "vector" else var
    return map_children(statement, lambda child: _visit(child, var))


def unfold_edge_rules(program: Program) -> Program:
    return program.with_body(_visit(program.body, None))

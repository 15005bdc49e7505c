"""Expressions as text, in Python's notation."""

from collections.abc import Callable

from kernelgen.expr.nodes import TRUE, Const, Expr, Load, Op, Sum, Var

_INFIX = {
    "add": "+",
    "sub": "-",
    "mul": "*",
    "div": "/",
    "floordiv": "//",
    "mod": "%",
    "and": "and",
    "or": "or",
    "xor": "^",
}
_INFIX |= {"lt": "<", "le": "<=", "ge": ">=", "eq": "==", "ne": "!="}


def sum_text(node: Sum, term_text: Callable[[Expr], str]) -> str:
    """As both Python and C would write it."""
    parts = [(factor, term_text(term) + f" * {abs(factor)}" * (abs(factor) != 1)) for term, factor in node.terms]
    parts += [(node.constant, str(abs(node.constant)))] if node.constant else []
    parts.sort(key=lambda part: part[0] < 0)
    written = "".join(f" {'-' if sign < 0 else '+'} {part}" for sign, part in parts)
    return written[3:] if parts[0][0] > 0 else f"-{written[3:]}"


def _operand(node: Expr) -> str:
    is_compound = isinstance(node, Sum) or (isinstance(node, Op) and node.name in _INFIX)
    return f"({text(node)})" if is_compound else text(node)


def text(node: Expr) -> str:
    match node:
        case Const():
            return repr(node.value)
        case Var():
            return node.name if node.lanes == 1 else f"lanes({node.extent})"
        case Sum():
            return sum_text(node, _operand)
        case Load():
            mask = "" if node.mask is TRUE else f" if {text(node.mask)}"
            return f"{node.buffer.name}[{', '.join(map(text, node.indices))}{mask}]"
    assert isinstance(node, Op)
    if node.name in _INFIX:
        return f" {_INFIX[node.name]} ".join(map(text if node.name in ("le", "ge") else _operand, node.args))
    return f"{node.dtype if node.name == 'cast' else node.name}({', '.join(map(text, node.args))})"

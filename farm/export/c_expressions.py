"""A spec's expressions as C that gives Python's answers. The functions that it calls are in `arithmetic.jinja`."""

import ast
import functools
from typing import NamedTuple

from farm.records.decision_tree import Box
from farm.records.errors import FarmError
from farm.search.bounds import bounds
from farm.search.expression import CONSTANTS, Expression

_SIGNS: dict[type, str] = {ast.Add: "+", ast.Sub: "-", ast.Mult: "*", ast.BitAnd: "&", ast.BitOr: "|", ast.BitXor: "^"}
_SIGNS |= {ast.Eq: "==", ast.NotEq: "!=", ast.Lt: "<", ast.LtE: "<=", ast.Gt: ">", ast.GtE: ">="}
_SIGNS |= {ast.UAdd: "+", ast.USub: "-", ast.Invert: "~", ast.Not: "!"}
_CHECKED: dict[type, str] = {ast.Add: "plus", ast.Sub: "minus", ast.Mult: "times"}
_FUNCTIONS: dict[type, str] = {ast.FloorDiv: "floor_div", ast.Mod: "floor_mod", ast.Pow: "power"}
_FUNCTIONS |= {ast.LShift: "shift_left", ast.RShift: "shift_right"}


class _C(NamedTuple):
    text: str
    kind: type  # bool, int or float
    is_compound: bool = False

    def __str__(self) -> str:
        return f"({self.text})" if self.is_compound else self.text


def _kind(*parts: _C) -> type:
    return float if any(each.kind is float for each in parts) else int


def _call(function: str, *parts: _C, kind: type | None = None) -> _C:
    kind = kind or _kind(*parts)
    return _C(f"{'real_' * (kind is float)}{function}({', '.join(each.text for each in parts)})", kind)


def _joined(sign: str, parts: list[_C]) -> _C:
    return _C(f" {sign} ".join(map(str, parts)), bool, True) if parts[1:] else parts[0]


class _Writer:
    def __init__(self, box: Box) -> None:
        self._box = box

    def write(self, node: ast.expr) -> _C:
        match node:
            case ast.Constant(value=bool(value)):
                return _C(str(int(value)), bool)
            case ast.Constant(value=int(value)) if abs(value) < 2**63:
                return _C(str(value), int)
            case ast.Constant(value=int(value) | float(value)):
                return _C(repr(float(value)).replace("inf", "1e999"), float)
            case ast.Name(id=name):
                return _C(str(int(CONSTANTS[name])), bool) if name in CONSTANTS else _C(f"shape_{name}", int)
            case ast.UnaryOp():
                operand = self.write(node.operand)
                return _C(
                    f"{_SIGNS[type(node.op)]}{operand}", bool if type(node.op) is ast.Not else _kind(operand), True
                )
            case ast.BinOp():
                return self._binary(node)
            case ast.BoolOp():
                return self._logic(node)
            case ast.IfExp():
                test, a, b = map(self.write, (node.test, node.body, node.orelse))
                return _C(f"{test} ? {a} : {b}", _kind(a, b), True)
            case ast.Compare():
                links = zip([node.left, *node.comparators], node.ops, node.comparators, strict=False)
                return _joined("&&", [self._comparison(*link) for link in links])
            case ast.Call(func=ast.Name(id=name)):
                function = {"min": "least", "max": "greatest"}.get(name, name)
                return functools.reduce(functools.partial(_call, function), map(self.write, node.args))
        raise FarmError(f"C has nothing like `{ast.unparse(node)}`")

    def _binary(self, node: ast.BinOp) -> _C:
        a, b, op = self.write(node.left), self.write(node.right), type(node.op)
        if op in _SIGNS:
            reach = max(map(abs, bounds(node, self._box))) if op in _CHECKED and _kind(a, b) is int else 0
            if reach >= 2**63:
                return _call(_CHECKED[op], a, b)
            # C works with an `int` unless an operand is wider, as a variable is.
            has_variable = a.text.startswith("shape_") and not a.is_compound
            wide = "(int64_t)" * (reach >= 2**31 and not has_variable)
            return _C(f"{wide}{a} {_SIGNS[op]} {b}", _kind(a, b), True)
        if op is ast.Div:
            return _call("div", a, b, kind=float)
        (least, _), (least_right, _) = (bounds(each, self._box) for each in (node.left, node.right))
        if op in (ast.FloorDiv, ast.Mod) and _kind(a, b) is int and least >= 0 and least_right > 0:
            return _C(f"{a} {'%' if op is ast.Mod else '/'} {b}", int, True)
        return _call(_FUNCTIONS[op], a, b, kind=float if op is ast.Pow and least_right < 0 else None)

    def _logic(self, node: ast.BoolOp) -> _C:
        """Python's gives one of its operands."""
        parts, is_or = list(map(self.write, node.values)), isinstance(node.op, ast.Or)
        if all(each.kind is bool for each in parts):
            return _joined("||" if is_or else "&&", parts)

        def choice(rest: _C, first: _C) -> _C:
            return _C(
                f"{first} != 0 ? {first if is_or else rest} : {rest if is_or else first}", _kind(first, rest), True
            )

        return functools.reduce(choice, reversed(parts))

    def _comparison(self, left: ast.expr, op: ast.cmpop, right: ast.expr) -> _C:
        if isinstance(right, ast.Tuple | ast.List):
            found = _joined("||", [self._comparison(left, ast.Eq(), each) for each in right.elts] or [_C("0", bool)])
            return found if isinstance(op, ast.In) else _C(f"!{found}", bool, True)
        return _C(f"{self.write(left)} {_SIGNS[type(op)]} {self.write(right)}", bool, True)


def c_expression(text: str, box: Box, whole: bool = False) -> str:
    """One operand, in which a variable N of the box is `shape_N`. Raises `FarmError` for one with a string in it."""
    written = _Writer(box).write(Expression(text).tree)
    return f"(int64_t){written}" if whole and written.kind is float else str(written)

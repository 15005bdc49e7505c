"""Puts known values into an expression, which leaves one of the other names alone."""

import ast
import contextlib
import copy
from collections.abc import Collection
from typing import Any

from farm.records.candidate import Config
from farm.search.expression import Expression, ExpressionError


def _constant(value: Any) -> ast.expr:
    """`ast.unparse` would not put a negative one in brackets."""
    is_negative = not isinstance(value, str) and value < 0
    return ast.UnaryOp(ast.USub(), ast.Constant(-value)) if is_negative else ast.Constant(value)


class _Folder(ast.NodeTransformer):
    def __init__(self, known: Config, kept: Collection[str]) -> None:
        self._known, self._kept = known, kept

    def visit(self, node: ast.AST) -> Any:
        is_open = any(isinstance(each, ast.Name) and each.id in self._kept for each in ast.walk(node))
        if isinstance(node, ast.expr) and not is_open and not isinstance(node, ast.Tuple | ast.List):
            with contextlib.suppress(ExpressionError):  # a division by zero stays as it is written
                return _constant(Expression(ast.unparse(node))(self._known))
        return super().visit(node)

    def visit_Call(self, node: ast.Call) -> ast.expr:
        return ast.Call(node.func, list(map(self.visit, node.args)), [])

    def visit_IfExp(self, node: ast.IfExp) -> ast.expr:
        test, body, orelse = map(self.visit, (node.test, node.body, node.orelse))
        return (body if test.value else orelse) if isinstance(test, ast.Constant) else ast.IfExp(test, body, orelse)

    def visit_BoolOp(self, node: ast.BoolOp) -> ast.expr:
        kept: list[ast.expr] = []
        for at, value in enumerate(map(self.visit, node.values), 1):
            is_decisive = isinstance(value, ast.Constant) and bool(value.value) == isinstance(node.op, ast.Or)
            kept += [value] * (is_decisive or not isinstance(value, ast.Constant) or at == len(node.values))
            if is_decisive:
                break
        return ast.BoolOp(node.op, kept) if kept[1:] else kept[0]


def folded(expression: Expression, known: Config, kept: Collection[str]) -> str:
    """`known` has all of its names but those that are `kept`."""
    return ast.unparse(_Folder(known, kept).visit(copy.deepcopy(expression.tree)))

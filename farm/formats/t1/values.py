"""A T1 parameter's `Values`: Python text that makes a list. It is parsed and walked, never handed to `eval`."""

import ast
import itertools
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

from farm.search.expression import Expression, ExpressionError, Names
from farm.spec.schema import MAX_VALUES

_MAX_CHARS = 1_000_000
_MAX_STEPS = 1_000_000
_LISTS = ("list", "tuple", "sorted", "reversed", "set")


def parsed(text: str) -> ast.expr:
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.parse(text[: _MAX_CHARS + 1].strip(), mode="eval").body
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        raise ExpressionError(f"{text[:80]!r} is not an expression, or is too long or too deeply nested") from None


class _Walk:
    def __init__(self) -> None:
        self._steps = 0
        self._expressions: dict[ast.expr, Expression] = {}

    def items(self, node: ast.expr, names: Names) -> list[Any]:
        match node:
            case ast.List() | ast.Tuple() | ast.Set():
                found = [item for element in node.elts for item in self._element(element, names)]
            case ast.BinOp(op=ast.Add()):
                found = self.items(node.left, names) + self.items(node.right, names)
            case ast.ListComp() | ast.GeneratorExp() | ast.SetComp():
                found = [self._scalar(node.elt, each) for each in self._bindings(node.generators, names)]
            case ast.Call(func=ast.Name(id="range"), keywords=[]):
                found = list(itertools.islice(range(*(self._scalar(arg, names) for arg in node.args)), MAX_VALUES + 1))
            case ast.Call(func=ast.Name(id=name), args=[inner], keywords=[]) if name in _LISTS:
                found = self.items(inner, names)
                found = sorted(found) if name == "sorted" else found[::-1] if name == "reversed" else found
            case _:
                raise ExpressionError(f"`{ast.unparse(node)[:80]}` is not a list, a range or a comprehension")
        self._spend(len(found))
        if len(found) > MAX_VALUES:
            raise ExpressionError(f"it makes more than {MAX_VALUES:,} values")
        return found

    def _element(self, node: ast.expr, names: Names) -> list[Any]:
        return self.items(node.value, names) if isinstance(node, ast.Starred) else [self._scalar(node, names)]

    def _bindings(self, generators: Sequence[ast.comprehension], names: Names) -> Iterator[Names]:
        if not generators:
            yield names
            return
        first = generators[0]
        if not isinstance(first.target, ast.Name):
            raise ExpressionError(f"`for {ast.unparse(first.target)[:40]}` does not bind one name")
        for value in self.items(first.iter, names):
            bound = {**names, first.target.id: value}
            if all(self._scalar(condition, bound) for condition in first.ifs):
                yield from self._bindings(generators[1:], bound)

    def _scalar(self, node: ast.expr, names: Names) -> Any:
        if isinstance(node, ast.Call) and ast.unparse(node.func) in ("int", "float", "str") and len(node.args) == 1:
            return {"int": int, "float": float, "str": str}[ast.unparse(node.func)](self._scalar(node.args[0], names))
        if node not in self._expressions:
            self._expressions[node] = Expression(ast.unparse(node))
            self._expressions[node].require_names(names)
        self._spend(1 + len(self._expressions[node].text) // 16)
        return self._expressions[node](names)

    def _spend(self, steps: int) -> None:
        self._steps += steps
        if self._steps > _MAX_STEPS:
            raise ExpressionError(f"it takes more than {_MAX_STEPS:,} steps")


def values_of(text: str) -> list[Any]:
    """Raises `ExpressionError`. A single value counts as a list of one."""
    node = parsed(text)
    try:
        return _Walk().items(ast.List([node]) if isinstance(node, ast.Constant | ast.UnaryOp) else node, {})
    except ExpressionError:
        raise
    except (TypeError, ValueError, OverflowError, RecursionError) as error:
        raise ExpressionError(f"{text[:80]!r} cannot be worked out: {error}") from None

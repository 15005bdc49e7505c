"""A spec's expressions: Python's syntax, parsed into closures and never handed to `eval`.

Every operation is bounded, so no expression can take long: there are no loops, strings can only be
compared, and integers are limited in size.
"""

import ast
import difflib
import math
import operator
import warnings
from collections.abc import Callable, Collection, Mapping
from typing import Any

MAX_CHARS = 10_000
MAX_DEPTH = 200
MAX_BITS = 1024

Names = Mapping[str, Any]
_Closure = Callable[[Names], Any]


class ExpressionError(ValueError):
    """The expression is not allowed, or cannot be evaluated."""


class UndefinedError(ExpressionError):
    """The expression has no value for these names, as after a division by zero."""


def _number(value: Any) -> Any:
    if isinstance(value, str):
        raise ExpressionError(f"does arithmetic on the string {value!r}")
    return value


def _too_large() -> ExpressionError:
    return ExpressionError(f"makes a number of more than {MAX_BITS} bits")


def _multiply(left: Any, right: Any) -> Any:
    product = left * right
    if isinstance(product, int) and product.bit_length() > MAX_BITS:
        raise _too_large()
    return product


def _power(base: Any, exponent: Any) -> Any:
    if abs(base) > 1 and exponent * math.log2(abs(base)) > MAX_BITS:
        raise _too_large()
    if isinstance(result := base**exponent, complex):
        raise UndefinedError("takes a root of a negative number")
    return result


def _shift_left(value: Any, places: Any) -> Any:
    if places > MAX_BITS:
        raise _too_large()
    return _multiply(value, 1 << places)


def ceil_div(dividend: Any, divisor: Any) -> Any:
    return -(-_number(dividend) // _number(divisor))


FUNCTIONS: Mapping[str, Callable[..., Any]] = {"min": min, "max": max, "ceil_div": ceil_div}
_BINARY: Mapping[type, Callable[[Any, Any], Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: _multiply,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: _power,
    ast.LShift: _shift_left,
    ast.RShift: operator.rshift,
    ast.BitAnd: operator.and_,
    ast.BitOr: operator.or_,
    ast.BitXor: operator.xor,
}
_UNARY: Mapping[type, Callable[[Any], Any]] = {
    ast.UAdd: operator.pos,
    ast.USub: operator.neg,
    ast.Invert: operator.invert,
    ast.Not: operator.not_,
}
_COMPARISONS: Mapping[type, Callable[[Any, Any], Any]] = {
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.In: lambda value, values: value in values,
    ast.NotIn: lambda value, values: value not in values,
}
# Specs are TOML, whose booleans are lower case.
CONSTANTS: Names = {"true": True, "false": False}


def _compile(node: ast.expr, depth: int) -> _Closure:
    if depth > MAX_DEPTH:
        raise ExpressionError(f"is nested more than {MAX_DEPTH} deep")

    def part(child: ast.expr) -> _Closure:
        return _compile(child, depth + 1)

    match node:
        case ast.Constant(value=bool() | int() | float() | str() as constant):
            if isinstance(constant, int) and constant.bit_length() > MAX_BITS:
                raise _too_large()
            return lambda names: constant
        case ast.Name(id=name):
            return (lambda names: CONSTANTS[name]) if name in CONSTANTS else operator.itemgetter(name)
        case ast.BinOp() if type(node.op) in _BINARY:
            binary, left, right = _BINARY[type(node.op)], part(node.left), part(node.right)
            return lambda names: binary(_number(left(names)), _number(right(names)))
        case ast.UnaryOp():
            unary, operand = _UNARY[type(node.op)], part(node.operand)
            return lambda names: unary(operand(names))
        case ast.BoolOp():
            return _short_circuit([part(value) for value in node.values], stop_on=isinstance(node.op, ast.Or))
        case ast.IfExp():
            test, body, orelse = part(node.test), part(node.body), part(node.orelse)
            return lambda names: body(names) if test(names) else orelse(names)
        case ast.Compare() if all(type(op) in _COMPARISONS for op in node.ops):
            return _comparison(node, part)
        case ast.Call(func=ast.Name(id=name), keywords=[]) if name in FUNCTIONS:
            if len(node.args) < 2 or (name == "ceil_div" and len(node.args) != 2):
                raise ExpressionError(f"calls {name} with {len(node.args)} arguments; it takes two")
            function, arguments = FUNCTIONS[name], [part(argument) for argument in node.args]
            return lambda names: function(*[argument(names) for argument in arguments])
        case ast.Call():
            raise ExpressionError(f"calls {ast.unparse(node.func)}; the only functions are min, max and ceil_div")
    raise ExpressionError(f"holds `{ast.unparse(node)}`; use arithmetic, comparisons, and, or and not")


def _short_circuit(parts: list[_Closure], stop_on: bool) -> _Closure:
    def evaluate(names: Names) -> Any:
        for part in parts:
            if bool(value := part(names)) is stop_on:
                break
        return value

    return evaluate


def _comparison(node: ast.Compare, part: Callable[[ast.expr], _Closure]) -> _Closure:
    def operand(op: ast.cmpop, child: ast.expr) -> _Closure:
        if not isinstance(op, ast.In | ast.NotIn):
            return part(child)
        if not isinstance(child, ast.Tuple | ast.List):
            raise ExpressionError("needs a list of values after `in`")
        members = [part(member) for member in child.elts]
        return lambda names: [member(names) for member in members]

    first = part(node.left)
    links = [(_COMPARISONS[type(op)], operand(op, to)) for op, to in zip(node.ops, node.comparators, strict=True)]

    def evaluate(names: Names) -> bool:
        left = first(names)
        for compare, following in links:
            if not compare(left, right := following(names)):
                return False
            left = right
        return True

    return evaluate


class Expression:
    """A parsed expression of a spec, such as a constraint. Call it with the values of its names."""

    def __init__(self, text: str) -> None:
        self.text = text
        if len(text) > MAX_CHARS:
            raise ExpressionError(f"the expression is longer than {MAX_CHARS} characters")
        try:
            with warnings.catch_warnings(action="ignore"):
                self.tree = ast.parse(" ".join(text.strip().splitlines()), mode="eval").body
            self._evaluate = _compile(self.tree, 0)
        except ExpressionError as error:
            raise ExpressionError(f"{self} {error}") from None
        except (SyntaxError, ValueError) as error:
            hint = "; write and, or, not" if any(sign in text for sign in ("&&", "||")) else ""
            raise ExpressionError(f"{self} is not an expression ({getattr(error, 'msg', error)}){hint}") from None
        except (RecursionError, MemoryError):
            raise ExpressionError(f"{self} is nested more than {MAX_DEPTH} deep") from None
        nodes = list(ast.walk(self.tree))
        called = {node.func for node in nodes if isinstance(node, ast.Call)}
        named = {node.id for node in nodes if isinstance(node, ast.Name) and node not in called}
        self.names = frozenset(named - CONSTANTS.keys())

    def __str__(self) -> str:
        return repr(self.text if len(self.text) <= 120 else self.text[:120] + " ...")

    def require_names(self, known: Collection[str]) -> None:
        for name in sorted(self.names - set(known)):
            close = difflib.get_close_matches(name, known, 1)
            hint = f"did you mean {close[0]}?" if close else f"the names are {', '.join(known) or 'none'}"
            raise ExpressionError(f"{self} uses the unknown name {name}; {hint}")

    def conjuncts(self) -> list["Expression"]:
        """Expressions that all hold just when this one does. Each can be tested on fewer names."""
        if isinstance(self.tree, ast.BoolOp) and isinstance(self.tree.op, ast.And):
            return [part for value in self.tree.values for part in Expression(ast.unparse(value)).conjuncts()]
        if isinstance(self.tree, ast.Compare) and len(self.tree.ops) > 1:
            links = zip([self.tree.left, *self.tree.comparators], self.tree.ops, self.tree.comparators, strict=False)
            return [Expression(ast.unparse(ast.Compare(left, [op], [right]))) for left, op, right in links]
        return [self]

    def __call__(self, names: Names) -> Any:
        try:
            return self._evaluate(names)
        except ExpressionError as error:
            raise type(error)(f"{self} {error}") from None
        except ZeroDivisionError:
            raise UndefinedError(f"{self} divides by zero") from None
        except OverflowError:
            raise ExpressionError(f"{self} {_too_large()}") from None
        except ValueError as error:
            raise UndefinedError(f"{self} has no value: {error}") from None
        except TypeError as error:
            raise ExpressionError(f"{self} cannot be evaluated: {error}") from None

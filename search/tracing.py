"""Writes a constraint that is a Python function as an expression, which a store can hold and a reader need not trust.

The function is called with symbols in the place of numbers, once for each way through its branches.
"""

import itertools
import math
import numbers
import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NoReturn

from farm.records.candidate import Config, Value
from farm.search.expression import MAX_CHARS, Expression, ExpressionError
from farm.search.function_constraint import FunctionConstraint
from farm.search.solver import holds

Parameters = Mapping[str, Sequence[Value]]

_MOST_CALLS, _MOST_BRANCHES, _SAMPLES = 4000, 60, 200
_ARITHMETIC = {"add": "+", "sub": "-", "mul": "*", "truediv": "/", "floordiv": "//", "mod": "%", "pow": "**"}
_ARITHMETIC |= {"lshift": "<<", "rshift": ">>", "and": "&", "or": "|", "xor": "^"}
_COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_OF_ONE = {"neg": "(-{0})", "pos": "(+{0})", "invert": "(~{0})", "abs": "max({0}, -{0})"}
_OF_ONE |= {"floor": "({0} // 1)", "ceil": "ceil_div({0}, 1)"}


class _Untraceable(BaseException):
    """No `Exception`, which the function might catch."""


class _Branch(BaseException):
    """The call has come to a choice that its path leaves open. Each way has a condition."""

    def __init__(self, conditions: Sequence[str]) -> None:
        self.conditions = conditions


class _Path:
    """The ways that one call takes."""

    def __init__(self, ways: Sequence[int]) -> None:
        self._ways, self._taken = iter(ways), dict[tuple[str, ...], int]()

    def choose(self, *conditions: str) -> int:
        if conditions not in self._taken:
            if (way := next(self._ways, None)) is None:
                raise _Branch(conditions)
            self._taken[conditions] = way
        return self._taken[conditions]


def _text(value: Any) -> str:
    if isinstance(value, _Symbol):
        return value.text
    if isinstance(value, bool | str):
        return repr(value)
    if isinstance(value, numbers.Real) and math.isfinite(value):
        number = int(value) if isinstance(value, numbers.Integral) else float(value)
        return f"({number})" if number < 0 else str(number)
    raise _Untraceable


class _Symbol:
    """A value of which only its expression is known."""

    __array_ufunc__ = None  # NumPy's numbers then leave the arithmetic to it

    def __init__(self, text: str, path: _Path) -> None:
        if len(text) > MAX_CHARS:
            raise _Untraceable
        self.text, self.path = text, path

    def __bool__(self) -> bool:
        return self.path.choose(self.text, f"not {self.text}") == 0

    def _refuse(self, *_: Any) -> NoReturn:
        raise _Untraceable

    __hash__ = __repr__ = __format__ = __index__ = __float__ = __getattr__ = _refuse


def _operation(form: str) -> Callable[..., _Symbol]:
    return lambda symbol, *others: _Symbol(form.format(symbol.text, *map(_text, others)), symbol.path)


for _name, _form in (
    *((name, f"({{0}} {sign} {{1}})") for name, sign in (_ARITHMETIC | _COMPARISONS).items()),
    *((f"r{name}", f"({{1}} {sign} {{0}})") for name, sign in _ARITHMETIC.items()),
    *_OF_ONE.items(),
):
    setattr(_Symbol, f"__{_name}__", _operation(_form))


class _Arguments(Mapping[str, Any]):
    """Symbols, but for the `listed` names, for which the call branches into their values as it reads them."""

    def __init__(self, names: Sequence[str], listed: Parameters, path: _Path) -> None:
        self._names, self._listed, self._path = names, listed, path

    def __getitem__(self, name: str) -> Any:
        if name not in self._names:
            raise KeyError(name)
        if (values := self._listed.get(name)) is None:
            return _Symbol(name, self._path)
        return values[self._path.choose(*(f"{name} == {_text(each)}" for each in values))]

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)


def _traced(constraint: FunctionConstraint, listed: Parameters) -> str:
    names, calls = sorted(constraint.names), itertools.count()

    def after(ways: tuple[int, ...]) -> str:
        if next(calls) > _MOST_CALLS or len(ways) > _MOST_BRANCHES:
            raise _Untraceable
        try:
            result = constraint.result(_Arguments(names, listed, _Path(ways)))
            return result.text if isinstance(result, _Symbol) else str(bool(result))
        except ZeroDivisionError:
            return "False"
        except _Branch as branch:
            conditions = branch.conditions
        outcomes = [(condition, after((*ways, way))) for way, condition in enumerate(conditions)]
        open_ways = [its if rest == "True" else f"{its} and {rest}" for its, rest in outcomes if rest != "False"]
        return f"({' or '.join(open_ways)})" if open_ways else "False"

    return after(())


def _agrees(expression: Expression, constraint: FunctionConstraint, parameters: Parameters, fixed: Config) -> bool:
    """A function may tell a symbol from a number, as `isinstance` does."""
    generator = random.Random(0)

    def near(value: Value) -> Value:
        if type(value) is not int:
            return value
        return generator.choice([value, value + 1, 2 * value, 2 ** generator.randrange(14), generator.randrange(1, 99)])

    for _ in range(_SAMPLES):
        names = {name: near(value) for name, value in fixed.items()}
        names |= {name: generator.choice(values) for name, values in parameters.items()}
        try:
            wanted = holds(constraint, names)
        except (ExpressionError, ZeroDivisionError):  # it need not take every shape
            continue
        if holds(expression, names) != wanted:
            return False
    return True


def as_expression(constraint: FunctionConstraint, parameters: Parameters, fixed: Config) -> str | None:
    """It holds for the same of these `parameters`, at any values of the `fixed` variables. None if there is no such.

    A function that needs a parameter's very value, as to look it up, is traced again for each of its values.
    """
    for listed in ({}, parameters):
        try:
            expression = Expression(_traced(constraint, listed))
            if _agrees(expression, constraint, parameters, fixed):
                return expression.text
        except (_Untraceable, Exception):  # whatever the function raises on a symbol
            continue
    return None

"""Constraints that are Python functions."""

import inspect
from collections.abc import Callable, Collection
from typing import Any

from farm.records.errors import FarmError
from farm.search.expression import Expression, ExpressionError, Names


class FunctionConstraint(Expression):
    """A function whose parameters are named like the spec's, or else one that takes them all as a dict."""

    def __init__(self, function: Callable[..., Any], variables: Collection[str], limits: Collection[str]) -> None:
        super().__init__("'unknown'")  # the solver can put no bounds on a string
        self._function, taken = function, list(inspect.signature(function).parameters.values())
        named = [each for each in taken if each.kind not in (each.VAR_KEYWORD, each.VAR_POSITIONAL)]
        unknown = [each.name for each in named if each.name not in (*variables, *limits) and each.default is each.empty]
        self.text = f"{getattr(function, '__name__', 'a function')}({', '.join(each.name for each in taken)})"
        self._takes_dict = len(unknown) == 1 and sum(each.default is each.empty for each in taken) == 1
        if unknown and not self._takes_dict:
            raise FarmError(f"constraints: {self} takes {unknown[0]}, but the names are {', '.join(variables)}")
        takes_all = self._takes_dict or any(each.kind is each.VAR_KEYWORD for each in taken)
        known = {each.name for each in named} & {*variables, *limits}
        self.names = frozenset([*known, *(variables if takes_all else ())])
        self._evaluate = self._call

    def result(self, values: Names) -> Any:
        """What the function returns for the values of just its `names`."""
        return self._function(values) if self._takes_dict else self._function(**values)

    def _call(self, names: Names) -> bool:
        values = {name: names[name] for name in self.names}
        try:
            return bool(self.result(values))
        except ZeroDivisionError:
            raise
        except Exception as error:
            raise ExpressionError(f"raises {type(error).__name__}: {error}") from None

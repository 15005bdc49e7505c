"""`tune_params` and `restrictions` as a spec's `params` and `constraints`, and a script's expressions over them."""

import inspect
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from farm.kernel_tuner.errors import ArgumentError
from farm.records.candidate import Config, Value
from farm.search.expression import Expression, ExpressionError
from farm.search.function_constraint import FunctionConstraint
from farm.search.space import EmptySpaceError, Space

Params = dict[str, Any]  # one config, with the script's own values

_RESERVED = ("grid_size_x", "grid_size_y", "grid_size_z", "time")


def substituted(text: str, params: Mapping[str, Any]) -> str:
    return re.sub(r"\w+", lambda word: str(params.get(word[0], word[0])), text)


def evaluated(argument: str, given: Any, params: Params) -> Any:
    """A function of the parameters, an expression in them, or a constant. An expression is the script's own Python."""
    try:
        if isinstance(given, str):
            return eval(substituted(given, params), {"np": np})
        return given(dict(params)) if callable(given) else given
    except Exception as error:
        raise ArgumentError(f"{argument}: {given!r:.120} raises {type(error).__name__}: {error}") from error


def _storable(value: Any) -> Value:
    value = value.item() if isinstance(value, np.generic) else value
    return value if isinstance(value, int | float | str) else str(value)


class Parameters:
    """A script's parameters. A value that a spec cannot hold, such as a tuple, is stored as its text."""

    def __init__(self, tune_params: Mapping[str, Any], argument: str = "tune_params") -> None:
        if not isinstance(tune_params, Mapping):
            raise ArgumentError(f"{argument}: it must be a dict, not a {type(tune_params).__name__}")
        self._own: dict[str, dict[Value, Any]] = {}
        for name, values in tune_params.items():
            if name in _RESERVED:
                raise ArgumentError(f"{argument}: {name} is a reserved name")
            if str(name).startswith(("nvml_", "tegra_")):
                raise ArgumentError(f"{argument}: {name} would change the device's settings, which the farm never does")
            if isinstance(values, str) or not np.iterable(values) or not (values := list(values)):
                raise ArgumentError(f"{argument}: {name} needs a list of values, not {values!r:.80}")
            self._own[name] = {_storable(v): v.item() if isinstance(v, np.generic) else v for v in values}
        self.names = list(self._own)

    def values(self, first: Config | None = None) -> dict[str, list[Value]]:
        """For the spec, whose default is the config `first`."""
        return {
            name: sorted(its, key=lambda value: first is not None and value != first[name])
            for name, its in self._own.items()
        }

    def first(self, constraints: Sequence[str | Callable[..., bool]]) -> Config:
        """The first config that they allow."""
        try:
            parsed = [
                Expression(c) if isinstance(c, str) else FunctionConstraint(c, self.names, ()) for c in constraints
            ]
            return Space(self.values(), parsed, {}).default
        except (ExpressionError, EmptySpaceError) as error:
            raise ArgumentError(f"restrictions: {error}") from None

    def of(self, config: Config) -> Params:
        return {name: its[config[name]] for name, its in self._own.items() if name in config}

    def position(self, config: Config) -> list[int]:
        """Sorts configs in the order of the script's values."""
        return [list(its).index(config[name]) for name, its in self._own.items()]

    def constraints(self, restrictions: Any) -> list[str | Callable[..., bool]]:
        if restrictions is None:
            return []
        is_list = isinstance(restrictions, list | tuple) and not _names_its_parameters(restrictions)
        return [self._constraint(each) for each in (restrictions if is_list else [restrictions])]

    def _constraint(self, given: Any) -> str | Callable[..., bool]:
        if isinstance(given, str):
            return self._written(given)
        function, names = given[:2] if _names_its_parameters(given) else (given, None)
        if not callable(function):
            raise ArgumentError(f"restrictions: {given!r:.80} is neither a string nor a function")
        if unknown := [name for name in names or () if name not in self.names]:
            raise ArgumentError(f"restrictions: {unknown[0]} is not one of tune_params")
        if hasattr(function, "preProcess"):  # a Constraint of the package python-constraint
            return self._over(names or self.names, lambda p: function(list(p), {k: [v] for k, v in p.items()}, p))
        if names is None:
            taken = inspect.signature(function).parameters
            kinds = [each.kind for each in taken.values()]
            if taken and taken.keys() <= set(self.names):
                return self._over(list(taken), lambda params: function(**params))
            if inspect.Parameter.VAR_KEYWORD in kinds:
                return self._over(self.names, lambda params: function(**params))
            required = [each for each in taken.values() if each.default is each.empty]
            if len(required) == 1 and inspect.Parameter.VAR_POSITIONAL not in kinds:
                return self._over(self.names, function)
        return self._over(names or self.names, lambda params: function(*params.values()))

    def _written(self, text: str) -> str | Callable[..., bool]:
        """As an expression of the spec if it is one, since the solver can then rule out many configs at once."""
        names = [name for name in self.names if name in re.findall(r"\w+", text)]
        try:
            Expression(text).require_names(self.names)
            if all(isinstance(value, int | float) for name in names for value in self._own[name].values()):
                return text
        except ExpressionError:
            pass
        try:
            code = compile(text.strip(), "restrictions", "eval")
        except SyntaxError as error:
            raise ArgumentError(f"restrictions: {text!r} is not an expression: {error.msg}") from None
        return self._over(names, lambda params: eval(code, {"np": np, **params}))

    def _over(self, names: Sequence[str], test: Callable[[Params], Any]) -> Callable[..., bool]:
        def restrictions(**config: Value) -> bool:
            return bool(test({name: self._own[name][config[name]] for name in names}))

        taken = [inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY) for name in names]
        vars(restrictions)["__signature__"] = inspect.Signature(taken)
        return restrictions


def _names_its_parameters(given: Any) -> bool:
    """Whether it is one restriction of the form (function, names)."""
    return isinstance(given, tuple) and len(given) > 1 and callable(given[0]) and isinstance(given[1], list | tuple)

"""The choices that the rules leave to the search."""

from collections.abc import Iterable, Mapping
from typing import TypeVar, cast

Value = int | bool | str
T = TypeVar("T", int, bool, str)


class Knobs:
    """A rule asks for a value where it needs one, which also declares the parameter.

    Where one choice changes what the others are for, a number may reach a rule that did not list it. So the rules take
    any positive number, and a word that they did not list means their default.
    """

    def __init__(self, config: Mapping[str, Value], prefix: str = "") -> None:
        self._config, self._prefix = config, prefix
        self.declared: dict[str, list[Value]] = {}
        self.constraints: list[str] = []

    def of(self, stage: str) -> "Knobs":
        """Those whose names begin with a stage's."""
        its = Knobs(self._config, stage.replace(".", "_") + "_")
        its.declared, its.constraints = self.declared, self.constraints
        return its

    def choose(self, name: str, default: T, others: Iterable[T] = ()) -> T:
        values: list[Value] = list(dict.fromkeys([default, *others]))
        self.declared[self._prefix + name] = values
        chosen = self._config.get(self._prefix + name, default)
        is_fit = type(chosen) is type(default) and (chosen in values or (type(chosen) is int and chosen > 0))
        return cast(T, chosen) if is_fit else default

    def flag(self, name: str, default: bool) -> bool:
        return self.choose(name, default, (False, True))

    def require(self, constraint: str) -> None:
        """In the notation of a spec, with `$` before each parameter. It only keeps the search from hopeless configs."""
        self.constraints.append(constraint.replace("$", self._prefix))


def up_to(limit: float, values: Iterable[int]) -> list[int]:
    """Those below the limit, and the first that reaches it: the rest would all give one schedule."""
    ordered = sorted(values)
    return [value for at, value in enumerate(ordered) if not at or ordered[at - 1] < limit]


def evened(total: int, most: int, unit: int = 1) -> int:
    """The size of as few blocks of about `most` as cover the total, so that no sliver is left at the end."""
    units = -(-total // unit)
    return -(-units // -(-units // max(1, most // unit))) * unit

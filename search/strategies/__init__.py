"""Strategies. Each is one module that names its class in `STRATEGY`, and loads on first use."""

import importlib
import random
from collections.abc import Container
from dataclasses import dataclass
from typing import Protocol, cast

from records.candidate import Candidate, Observation
from search.space import Space

NAMES = ("auto", "random", "grid", "tpe")


@dataclass(frozen=True)
class Setting:
    """What a strategy works in."""

    space: Space
    generator: random.Random
    taken: Container[Candidate]  # proposed or known already; it grows as the search goes on
    trials: int | None  # how many more it will be asked for at most, if that is known
    joint: bool = False  # whether it also proposes transforms; those that turn out not to apply are dropped


class Strategy(Protocol):
    def __init__(self, setting: Setting) -> None: ...

    def propose(self) -> Candidate | None:
        """A valid candidate that is not taken, or None if it has none to offer just now.

        It is called again before earlier proposals have their results.
        """

    def tell(self, observation: Observation) -> None:
        """Learn a result, which may be of a candidate that another proposed."""


def create(name: str, setting: Setting) -> Strategy:
    return cast("type[Strategy]", importlib.import_module(f"{__name__}.{name}").STRATEGY)(setting)

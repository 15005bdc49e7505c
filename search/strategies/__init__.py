"""Strategies. Each is one module that names its class in `STRATEGY`, and loads on first use."""

import importlib
import random
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Protocol, cast, runtime_checkable

from farm.records.candidate import Candidate, Observation
from farm.records.log import Log, Subject
from farm.search.action_masks import ActionMasks
from farm.search.sequences import ActionMask
from farm.search.space import Space

if TYPE_CHECKING:
    from farm.search.policy.file import Policy

NAMES = ("auto", "random", "grid", "tpe", "gp", "rl")
WITH_POLICY = ("auto", "rl")


@dataclass(frozen=True)
class Knowledge:
    """What a search knows before it starts."""

    subject: Subject = field(default_factory=Subject)
    history: Callable[[], Sequence[Log]] = list  # the kernel's other tasks; read only by those who use them
    policy: "Policy | None" = None


@dataclass(frozen=True)
class Setting:
    """What a strategy works in."""

    space: Space
    generator: random.Random
    taken: Container[Candidate]  # proposed or known already; it grows as the search goes on
    trials: int | None  # how many more it will be asked for at most, if that is known
    joint: bool  # whether it also proposes transforms; those that turn out not to apply are dropped
    action_masks: ActionMasks
    knowledge: Knowledge
    advised: set[Candidate] = field(default_factory=set)  # a strategy adds those that the policy chose


class Strategy(Protocol):
    def __init__(self, setting: Setting) -> None: ...

    def propose(self) -> Candidate | None:
        """A valid candidate that is not taken, or None if it has none to offer just now.

        It is called again before earlier proposals have their results. In a joint search, a config that is taken
        asks for another of its sequences.
        """

    def tell(self, observation: Observation) -> None:
        """Learn a result, which may be of a candidate that another proposed."""


@runtime_checkable
class Sequencer(Protocol):
    """A strategy that chooses the transforms anew once it has seen the config's PTX."""

    def sequence(self, wish: Candidate, action_mask: ActionMask) -> Candidate: ...


def create(name: str, setting: Setting) -> Strategy:
    return cast("type[Strategy]", importlib.import_module(f"{__name__}.{name}").STRATEGY)(setting)

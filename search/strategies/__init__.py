"""Search strategies: the `Strategy` base class, and one module for each built-in strategy.

A module here defines one subclass of `Strategy`, and the module's name is the name that `--strategy` takes.
A module is imported only when its strategy is used, so importing this package loads neither NumPy nor Optuna.
"""

import copy
import importlib
import pkgutil
import random
from abc import ABC, abstractmethod
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Self

from farm.records.candidate import Candidate, Config, Observation
from farm.records.errors import FarmError
from farm.records.log import Log, Subject
from farm.search.sequences import ActionMask

if TYPE_CHECKING:
    from farm.search.action_masks import ActionMasks
    from farm.search.policy.file import Policy
    from farm.search.space import Space

__all__ = ["Candidate", "Knowledge", "Observation", "Setting", "Strategy", "StrategyError", "strategy_name"]

NAMES = tuple(module.name for module in pkgutil.iter_modules(__path__) if not module.name.startswith("_"))
WITH_POLICY = ("auto", "rl")


class StrategyError(FarmError):
    """A strategy is unknown, raised an exception, or proposed something that is not in the space."""


@dataclass(frozen=True)
class Knowledge:
    """What a search knows before its first trial: the task, the results of related tasks, and a trained policy."""

    subject: Subject = field(default_factory=Subject)
    history: Callable[[], Sequence[Log]] = list  # the kernel's other tasks; read only by those who use them
    policy: "Policy | None" = None
    starting_points: Sequence[Config] = ()  # configs that someone found good, the likeliest first


@dataclass(frozen=True)
class Setting:
    """What a strategy is given for one task: the space, the random generator and the candidates already taken."""

    space: "Space"
    generator: random.Random
    taken: Container[Candidate]  # proposed or known already; it grows as the search goes on
    trials: int | None  # how many more it will be asked for at most, if that is known
    joint: bool  # whether it also proposes transforms; those that turn out not to apply are dropped
    action_masks: "ActionMasks"
    knowledge: Knowledge
    advised: set[Candidate] = field(default_factory=set)  # a strategy adds those that the policy chose


class Strategy(ABC):
    """Chooses the candidates to try, as an Optuna sampler does. A subclass needs only `propose`.

    Each task searches with its own shallow copy of the object. So options belong in `__init__`, and whatever
    changes during a search belongs in `start`.
    """

    name = ""  # what the store records; by default the name of the class
    setting: Setting

    def for_task(self, setting: Setting) -> Self:
        """A started copy."""
        started = copy.copy(self)
        vars(started).update(setting=setting)  # a subclass may be a frozen dataclass
        started.start()
        return started

    def start(self) -> None:  # noqa: B027
        """Set up the state for one task, which `self.setting` describes."""

    @abstractmethod
    def propose(self) -> Candidate | None:
        """A candidate of the space. For None, or a candidate that is taken, the study draws a random one.

        It is called again before earlier proposals have their results. In a joint search, a config that is taken
        asks for another of its sequences.
        """

    def propose_batch(self, most: int) -> list[Candidate]:
        """Up to `most` different candidates, for a strategy that makes several faster than one by one."""
        return [] if (candidate := self.propose()) is None else [candidate]

    def tell(self, observation: Observation) -> None:  # noqa: B027
        """Learn a result, which may be of a candidate that this strategy did not propose."""

    def sequence(self, wish: Candidate, action_mask: ActionMask) -> Candidate:
        """In a joint search, choose a proposal's transforms again, now that its config has been compiled."""
        return wish


def resolve(strategy: str | Strategy) -> Strategy:
    """The built-in strategy of that name, or the object itself."""
    if isinstance(strategy, Strategy):
        return strategy
    if strategy_name(strategy) not in NAMES:
        raise StrategyError(f"the strategy {strategy!r} is unknown; choose from {', '.join(NAMES)}")
    module = importlib.import_module(f"{__name__}.{strategy}")
    defined = (each for each in vars(module).values() if isinstance(each, type) and each.__module__ == module.__name__)
    if len(classes := [each for each in defined if issubclass(each, Strategy)]) != 1:
        raise StrategyError(f"{module.__file__} must define one subclass of Strategy, not {len(classes)}")
    return classes[0]()


def strategy_name(strategy: str | Strategy) -> str:
    """The text that the store records for a strategy."""
    if not isinstance(strategy, str | Strategy):
        raise StrategyError(f"a strategy must be a name or an instance of a subclass of Strategy, not {strategy!r:.80}")
    return strategy if isinstance(strategy, str) else strategy.name or type(strategy).__name__

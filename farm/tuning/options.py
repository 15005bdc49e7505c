"""What `tune` is asked to do, checked."""

import numbers
import os
import random
from dataclasses import dataclass
from typing import TYPE_CHECKING

from farm.records.errors import FarmError
from farm.records.spelling import option
from farm.search.policy import require_torch
from farm.search.policy.loading import load_policy
from farm.search.strategies import NAMES, WITH_POLICY, Strategy, strategy_name
from farm.text.options import check_count, parse_duration
from farm.workers.executors import OpenExecutor, executor_at

if TYPE_CHECKING:
    from farm.search.policy.file import Policy

DEFAULT_TRIALS = 200


def check_strategy(strategy: str, has_policy: bool) -> str:
    if (strategy := strategy.lower()) not in NAMES:
        raise FarmError(f"{option('strategy', strategy, True)} is unknown; choose from {', '.join(NAMES)}")
    if has_policy and strategy not in WITH_POLICY:
        raise FarmError(f"{option('strategy', strategy)} uses no {option('policy')}; choose {' or '.join(WITH_POLICY)}")
    if strategy == "rl":
        require_torch(option("strategy", "rl"))
    return strategy


def random_seed() -> int:
    return random.SystemRandom().getrandbits(31)


@dataclass(frozen=True)
class ResourceOptions:
    """How much a run takes of its machines. On one machine, only `devices` counts."""

    devices: int | None = None  # of each model, at most
    wait_s: float | None = None  # for a node, or a device that other jobs hold
    ships_code: bool = False  # whether the nodes get the farm as a runtime environment

    @classmethod
    def of(cls, devices: int | None, wait: float | str | None, runtime_env: bool) -> "ResourceOptions":
        """From the values that a user gives."""
        check_count(option("devices"), devices)
        return cls(devices and int(devices), None if wait is None else parse_duration(wait, "wait"), bool(runtime_env))

    def over(self, other: "ResourceOptions") -> "ResourceOptions":
        """With the other's values where these say nothing."""
        return ResourceOptions(
            self.devices or other.devices, self.wait_s or other.wait_s, self.ships_code or other.ships_code
        )

    def executor_at(self, address: str | None) -> OpenExecutor:
        return executor_at(address, self.devices, self.ships_code)


@dataclass(frozen=True)
class SearchOptions:
    """How each task of a run is searched. `trials` and `time_s` are its budget."""

    strategy: str | Strategy
    seed: int
    policy: "Policy | None" = None
    trials: int | None = None
    time_s: float | None = None

    @property
    def strategy_name(self) -> str:
        return strategy_name(self.strategy)

    @classmethod
    def of(
        cls,
        trials: int | None,
        time: float | str | None,
        strategy: str | Strategy = "auto",
        seed: int | None = None,
        policy: str | os.PathLike[str] | None = None,
    ) -> "SearchOptions":
        """From the values that a user gives."""
        if isinstance(strategy, str):
            strategy = check_strategy(strategy, policy is not None)
        strategy_name(strategy)  # refuses any other object
        check_count(option("trials"), trials)
        if seed is not None and (not isinstance(seed, numbers.Integral) or abs(seed) >= 2**63):
            raise FarmError(f"{option('seed')} must be a whole number below 2^63, not {seed!r}")
        if trials is None and time is None and strategy != "grid":
            trials = DEFAULT_TRIALS
        seed, time_s = random_seed() if seed is None else int(seed), None if time is None else parse_duration(time)
        return cls(strategy, seed, load_policy(policy), trials and int(trials), time_s)

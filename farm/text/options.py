"""Options as the command line and the Python functions take them, checked."""

import math
import numbers
import os
import random
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from farm.records.errors import FarmError
from ptxopt import actions

if TYPE_CHECKING:
    from farm.search.policy.file import Policy

DEFAULT_TRIALS = 200
_SECONDS = {"ms": 0.001, "s": 1, "sec": 1, "m": 60, "min": 60, "h": 3600, "d": 86400}
_DURATION_PART = r"\s*(\d+\.?\d*|\.\d+)\s*(ms|sec|s|min|m|h|d)\s*"


def parse_assignments(text: str, option: str) -> dict[str, str]:
    """`A=1,B=x` as a dict. A comma that no `NAME=` follows is part of a value."""
    values: dict[str, str] = {}
    for part in re.split(r"[,;\s]+(?=\w+\s*=(?!=))", text.strip().rstrip(",;")):
        name, sign, value = (piece.strip() for piece in part.partition("="))
        if not name.isidentifier() or not sign:
            raise FarmError(f"{option} {text!r} is not of the form NAME=VALUE,NAME=VALUE")
        if name in values:
            raise FarmError(f"{option} gives {name} twice")
        values[name] = value
    return values


def parse_shape(shape: Mapping[str, int] | str | None) -> dict[str, int] | None:
    if shape is None:
        return None
    given: Mapping[str, Any] = parse_assignments(shape, "--shape") if isinstance(shape, str) else shape
    for name, value in given.items():
        if not re.fullmatch(r"[-+]?[0-9](_?[0-9]){0,17}", str(value)):
            raise FarmError(f"--shape gives {name} the value {value!r}; it must be an integer below 10^18")
    return {name: int(value) for name, value in given.items()}


def parse_transforms(words: Sequence[str]) -> tuple[str, ...]:
    try:
        return actions.checked(" ".join(words).replace(",", " ").split())
    except ValueError as error:
        raise FarmError(str(error)) from None


def parse_duration(duration: float | str, option: str = "--time") -> float:
    text = str(duration).lower()
    try:
        if re.fullmatch(f"(?:{_DURATION_PART})+", text):
            seconds = sum(float(number) * _SECONDS[unit] for number, unit in re.findall(_DURATION_PART, text))
        else:
            seconds = float(text)
    except ValueError:
        seconds = math.nan
    if not 0 < seconds < math.inf:
        raise FarmError(f"{option} {duration!r} is not a duration; write it like 90s, 5m or 1h30m")
    return seconds


def check_count(option: str, count: int | None) -> None:
    if count is not None and (not isinstance(count, numbers.Integral) or count < 1):
        raise FarmError(f"{option} must be a whole number of at least 1, not {count!r}")


def check_name(option: str, name: str | None) -> str | None:
    if name is not None and not (name.strip() and name.isprintable() and len(name) <= 200):
        raise FarmError(f"{option} {name[:40]!r} must be from 1 to 200 printable characters")
    return name and name.strip()


def check_strategy(strategy: str, has_policy: bool) -> str:
    from farm.search.policy import require_torch
    from farm.search.strategies import NAMES, WITH_POLICY

    if (strategy := strategy.lower()) not in NAMES:
        raise FarmError(f"--strategy {strategy!r} is unknown; choose from {', '.join(NAMES)}")
    if has_policy and strategy not in WITH_POLICY:
        raise FarmError(f"--strategy {strategy} uses no --policy; choose {' or '.join(WITH_POLICY)}")
    if strategy == "rl":
        require_torch("--strategy rl")
    return strategy


@dataclass(frozen=True)
class Request:
    """What `tune` is asked to do."""

    spec: Path
    shape: Mapping[str, int] | None
    trials: int | None
    time_s: float | None
    strategy: str
    seed: int
    device: str | None
    address: str | None
    db: str | os.PathLike[str] | None
    policy: "Policy | None" = None

    @classmethod
    def of(
        cls,
        spec: str | os.PathLike[str],
        shape: Mapping[str, int] | str | None,
        trials: int | None,
        time: float | str | None,
        strategy: str,
        seed: int | None,
        device: str | None,
        address: str | None,
        db: str | os.PathLike[str] | None,
        policy: str | os.PathLike[str] | None = None,
    ) -> "Request":
        from farm.search.policy.loading import load_policy

        strategy = check_strategy(strategy, policy is not None)
        check_count("--trials", trials)
        if seed is not None and (not isinstance(seed, numbers.Integral) or abs(seed) >= 2**63):
            raise FarmError(f"--seed must be a whole number below 2^63, not {seed!r}")
        if trials is None and time is None and strategy != "grid":
            trials = DEFAULT_TRIALS
        return cls(
            Path(spec),
            parse_shape(shape),
            trials and int(trials),
            None if time is None else parse_duration(time),
            strategy,
            random.SystemRandom().getrandbits(31) if seed is None else int(seed),
            device,
            address,
            db,
            load_policy(policy),
        )

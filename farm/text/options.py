"""Options as the command line and the Python functions take them, checked."""

import math
import numbers
import os
import re
from collections.abc import Mapping, Sequence

from farm.records.candidate import Shape
from farm.records.errors import FarmError
from farm.records.spelling import DEVICE_VARIABLE, DeviceFromEnvironment, option
from ptxopt import actions

_SECONDS = {"ms": 0.001, "s": 1, "sec": 1, "m": 60, "min": 60, "h": 3600, "d": 86400}
_DURATION_PART = r"\s*(\d+\.?\d*|\.\d+)\s*(ms|sec|s|min|m|h|d)\s*"

CHECKED_CONFIGS = 32  # of a space, unless `farm check --configs` says otherwise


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


def parse_shape(shape: Shape | str | None) -> dict[str, int | str] | None:
    """A value may be a word, such as a dtype of a Triton kernel's shape."""
    if shape is None:
        return None
    given = parse_assignments(shape, option("shape")) if isinstance(shape, str) else shape
    if not isinstance(given, Mapping):
        raise FarmError(f'{option("shape", shape)} does not name its variables; write it like {{"M": 64, "N": 64}}')
    parsed: dict[str, int | str] = {}
    for name, value in given.items():
        if re.fullmatch(r"[-+]?[0-9](_?[0-9]){0,17}", text := str(value)):
            parsed[name] = int(value)
        elif text.isidentifier() or (isinstance(value, str) and not isinstance(shape, str)):
            parsed[name] = {"true": True, "false": False}.get(text.lower(), text)
        else:
            raise FarmError(f"{option('shape')} gives {name} the value {value!r}; it must be an integer below 10^18")
    return parsed


def chosen_device(given: str | None) -> str | None:
    """The device that the user gave, or else FARM_DEVICE's."""
    if given is not None and not isinstance(given, str):
        raise FarmError(f"{option('device', given)} is not text; give a kind of device, or words of a device's name")
    if given is None and (named := os.environ.get(DEVICE_VARIABLE, "").strip()):
        return DeviceFromEnvironment(named)
    return given


def parse_transforms(words: Sequence[str]) -> tuple[str, ...]:
    try:
        return actions.checked(" ".join(words).replace(",", " ").split())
    except ValueError as error:
        raise FarmError(str(error)) from None


def parse_duration(duration: float | str, name: str = "time") -> float:
    text = str(duration).lower()
    try:
        if re.fullmatch(f"(?:{_DURATION_PART})+", text):
            seconds = sum(float(number) * _SECONDS[unit] for number, unit in re.findall(_DURATION_PART, text))
        else:
            seconds = float(text)
    except ValueError:
        seconds = math.nan
    if not 0 < seconds < math.inf:
        raise FarmError(f"{option(name, duration, True)} is not a duration; write it like 90s, 5m or 1h30m")
    return seconds


def check_count(option: str, count: int | None) -> None:
    if count is not None and (not isinstance(count, numbers.Integral) or count < 1):
        raise FarmError(f"{option} must be a whole number of at least 1, not {count!r}")


def check_name(option: str, name: str | None) -> str | None:
    if name is not None and not (name.strip() and name.isprintable() and len(name) <= 200):
        raise FarmError(f"{option} {name[:40]!r} must be from 1 to 200 printable characters")
    return name and name.strip()

"""A candidate as text: what `farm trials` prints, and `--config` reads back."""

import ast
import json
import re
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from farm.records.candidate import Config, Value, assignments
from farm.records.errors import FarmError
from farm.text.options import parse_transforms
from ptxopt.actions import TRANSFORMS

_NEXT_NAME = re.compile(r"[,;\s]+(?=\w+\s*=(?!=))")
_QUOTED = r"""'(?:[^']|'"'"')*'|"(?:[^"\\]|\\.)*\""""
# A quoted value is taken whole. Any other runs up to the next `NAME=`, so it may hold commas and spaces.
_ASSIGNMENT = re.compile(rf"(\w+)\s*=\s*(?:({_QUOTED})(?=[,;\s]|$)|(.*?))(?:{_NEXT_NAME.pattern}|[,;\s]*$)", re.DOTALL)
_FORM = "NAME=VALUE,NAME=VALUE, then any transforms"
_TRANSFORMS = {name.lower() for name in TRANSFORMS}


@dataclass(frozen=True)
class GivenConfig:
    """What a user wrote. A quoted value has two readings, since the quotes may be its own, as a C string's are."""

    readings: Mapping[str, Sequence[str]]  # by parameter, the likelier first
    transforms: tuple[str, ...] = ()


def continues_config(word: str) -> bool:
    """Whether a word of a command line can only be more of the config that stands before it."""
    return word.lower() in _TRANSFORMS or re.match(r"\w+=", word) is not None


def _spelled(value: Value) -> Value:
    """Quoted where a shell would split or expand it, or where it would not read back as one value."""
    if not isinstance(value, str):
        return value
    if not value.isprintable():
        return json.dumps(value)
    is_ambiguous = shlex.quote(value) == value and ("," in value or value.lower() in _TRANSFORMS)
    return f"'{value}'" if is_ambiguous else shlex.quote(value)


def config_text(config: Config, transforms: Sequence[str] = ()) -> str:
    """As in `A=1,B='unsigned int' vec_ld vec_st`."""
    return " ".join([assignments({name: _spelled(value) for name, value in config.items()}), *transforms]).strip()


def _unquoted(text: str) -> str:
    try:
        return str(json.loads(text)) if text[0] == '"' else shlex.split(text)[0]
    except ValueError:
        return text[1:-1]


def _from_json(text: str) -> tuple[dict[str, list[str]], list[str]]:
    """A config, a config and then its transforms, or a whole trial or result."""
    if text.startswith('"'):  # a cell of a CSV file, with its quotes doubled
        text = text.replace('""', "\0").replace('"', "").replace("\0", '"')
    try:
        found, end = json.JSONDecoder().raw_decode(text)
    except (ValueError, RecursionError) as error:
        try:
            found, end = ast.literal_eval(text), len(text)  # as Python prints a result's config
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            raise FarmError(f"--config {text[:200]!r} is not JSON: {error}; put it between single quotes") from None
    transforms: Any = re.findall(r"\w+", text[end:])
    if isinstance(found, list) and len(found) == 1:
        (found,) = found
    if isinstance(found, dict) and isinstance(found.get("config"), dict):
        found, transforms = found["config"], found.get("transforms") or transforms
    if not isinstance(found, dict) or not isinstance(transforms, list):
        raise FarmError(f"--config {text[:200]!r} is JSON, but not one config, trial or result")
    values = {str(name): [str(value)] for name, value in found.items()}
    return values, list(map(str, transforms))


def _from_assignments(text: str) -> tuple[dict[str, list[str]], list[str]]:
    rest, transforms = text, list[str]()
    while (last := re.search(r"(?:^|(?<!\s=)(?<!\s)\s+|,)(\w+)$", rest)) and last[1].lower() in _TRANSFORMS:
        rest, transforms = rest[: last.start()], [last[1], *transforms]
    values: dict[str, list[str]] = {}
    at = 0
    while at < len(rest):
        if not (found := _ASSIGNMENT.match(rest, at)):
            raise FarmError(f"--config {text!r} is not of the form {_FORM}")
        name, quoted, bare = found.groups()
        if name in values:
            raise FarmError(f"--config gives {name} twice")
        values[name], at = [_unquoted(quoted), quoted] if quoted else [bare], found.end()
    return values, transforms


def parse_config(text: str | None, more_transforms: str = "") -> GivenConfig:
    text = (text or "").strip()
    read = _from_json if text.startswith(("{", "[", '"{')) else _from_assignments
    values, transforms = read("" if text.lower() == "default" else text)
    return GivenConfig(values, parse_transforms([*transforms, more_transforms]))

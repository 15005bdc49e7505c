"""Reading a spec, and saying what is wrong with it."""

import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

from pydantic import ValidationError

from farm.files.reading import read_text
from farm.records.errors import FarmError
from farm.spec.schema import Keys

T = TypeVar("T", bound=Keys)

MAX_SPEC_BYTES = 4 << 20
_SHOWN_ERRORS = 5


def _describe(error: Mapping[str, Any], document: Any) -> str:
    place, node = "", document
    for step in error["loc"]:
        if isinstance(step, int):
            node = node[step] if isinstance(node, list) else None
            name = node.get("name") if isinstance(node, dict) else None
            place += f".{name}" if isinstance(name, str) and name.isidentifier() else f"[{step}]"
        elif step != "[key]":
            node = node.get(step) if isinstance(node, dict) else None
            place += f".{step}"
    if error["type"] == "missing":
        message = "this key is required; add it"
    elif error["type"] == "value_error":
        message = str(error["ctx"]["error"])
    else:
        message = f"{error['msg'].removeprefix('Input ')}, not {str(error['input'])[:80]!r}"
    return f"{place.lstrip('.')}: {message}" if place else message


def read_toml(path: Path, schema: type[T]) -> T:
    text = read_text(path, MAX_SPEC_BYTES)
    try:
        document = tomllib.loads(text)
        return schema.model_validate(document)
    except ValidationError as invalid:
        lines = [_describe(error, document) for error in invalid.errors()[:_SHOWN_ERRORS]]
        raise FarmError("\n".join(f"{path}: {line}" for line in lines)) from None
    except ValueError as error:
        raise FarmError(f"{path}: not valid TOML: {error}") from None
    except RecursionError:
        raise FarmError(f"{path}: its arrays or tables are nested too deeply") from None

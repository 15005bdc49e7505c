"""Says what pydantic found wrong with a table, by the keys that its author wrote."""

from collections.abc import Mapping
from typing import Any

from pydantic import ValidationError

_SHOWN_ERRORS = 5


def _describe(error: Mapping[str, Any], document: Any) -> str:
    place, node = "", document
    for step in error["loc"]:
        if isinstance(step, int):
            node = node[step] if isinstance(node, list | tuple) else None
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


def error_lines(invalid: ValidationError, document: Any) -> list[str]:
    return [_describe(error, document) for error in invalid.errors()[:_SHOWN_ERRORS]]

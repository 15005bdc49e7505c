"""Content keys."""

import dataclasses
import hashlib
import json
from typing import Any


def _plain(value: Any) -> Any:
    if isinstance(value, bytes):
        return hashlib.sha256(value).hexdigest()
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return vars(value)
    raise TypeError(f"cannot key a {type(value).__name__}")


def digest(*parts: Any) -> str:
    """A 128-bit key of JSON values, bytes and dataclasses. The order of a dict's keys does not count."""
    text = json.dumps(parts, sort_keys=True, default=_plain)
    return hashlib.sha256(text.encode()).hexdigest()[:32]

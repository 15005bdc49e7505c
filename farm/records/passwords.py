"""Keeps a database's password out of messages, and away from the code that the farm runs."""

import re
import sys
from collections.abc import Mapping
from urllib.parse import unquote

# In a URL, where it may hold @ or /; or as libpq's keyword, which a URL's query takes too.
_PASSWORD = re.compile(
    r"(?i)(postgres[\w+]*:[/\w.%@-]*?:)(?!\d+/[^@]*\?[^@]*=)(\S.*)(?=@)|(password\s*=\s*)('[^']*'|[^\s&'\"]+)"
)
_VARIABLES = ("FARM_DB", "PGPASSWORD", "PGSSLPASSWORD", "PGPASSFILE")
_SECRET_NAME = re.compile(r"(?i)pass|pw|secret|cred")


def hidden(text: str) -> str:
    return _PASSWORD.sub(lambda match: f"{match[1] or match[3]}***", text)


def without_passwords(environment: Mapping[str, str]) -> dict[str, str]:
    """Any variable may hold a store's URL, as DATABASE_URL often does, or the password that went into one."""
    matches = (match for text in (*sys.argv, *environment.values()) for match in _PASSWORD.finditer(text))
    secrets = {unquote(match[2] or match[4]) for match in matches}
    return {
        name: value
        for name, value in environment.items()
        if not (name in _VARIABLES or _PASSWORD.search(value) or (value in secrets and _SECRET_NAME.search(name)))
    }

"""Keeps a database's password out of messages, and away from the code that the farm runs."""

import re
from collections.abc import Mapping

# In a URL, where it may hold @ or /; or as libpq's keyword, which a URL's query takes too.
_PASSWORD = re.compile(
    r"(?i)((?:postgres[\w+]*:|\w://?)[/\w.%-]*:)(?!\d+/[^@]*\?[^@]*=)\S.*(?=@)|(password\s*=\s*)(?:'[^']*'|[^\s&'\"]+)"
)
_VARIABLES = ("FARM_DB", "PGPASSWORD", "PGSSLPASSWORD", "PGPASSFILE")


def hidden(text: str) -> str:
    return _PASSWORD.sub(lambda match: f"{match[1] or match[2]}***", text)


def without_passwords(environment: Mapping[str, str]) -> dict[str, str]:
    """Any variable may hold a store's URL, as DATABASE_URL often does."""
    return {name: value for name, value in environment.items() if name not in _VARIABLES and hidden(value) == value}

"""Imports what an optional extra installs."""

import importlib
from typing import Any

from farm.records.errors import FarmError


def install_line(extra: str) -> str:
    return f"pip install '.[{extra}]' in a clone of kernelfarm"


def import_extra(module: str, extra: str, needed_by: str) -> Any:
    """Raises `FarmError`, with the install line, if the module is missing or broken."""
    try:
        return importlib.import_module(module)
    except Exception as error:  # a broken package raises whatever its libraries do
        package = module.partition(".")[0]
        is_missing = isinstance(error, ModuleNotFoundError) and error.name == package
        cause = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"
        state = "is not installed" if is_missing else f"fails to import ({cause})"
        raise FarmError(
            f"{needed_by} needs {package}, which {state}; install the `{extra}` extra: {install_line(extra)}"
        ) from None

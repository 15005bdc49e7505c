"""Runs a function from a user's Python file. Do that only in a sandbox that is then discarded."""

import importlib.util
import os
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

from records.errors import FarmError


def load_function(key: str, path: Path, name: str) -> Callable[..., Any]:
    """`key` is the spec's that names it."""
    os.chdir(path.parent)
    sys.path.insert(0, str(path.parent))
    sys.dont_write_bytecode = True  # bytecode is keyed by size and second, so a quick edit would be missed
    for module in [module for module in sys.modules if module.partition(".")[0] in ("records", "workers")]:
        del sys.modules[module]  # the user may have modules of these names
    spec = importlib.util.spec_from_file_location(f"kernelfarm_{key}", path)
    assert spec is not None and spec.loader is not None
    sys.modules[spec.name] = loaded = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(loaded)
    if not callable(function := getattr(loaded, name, None)):
        raise FarmError(f"{key}: {path.name} defines no function {name!r}")
    return function  # type: ignore[no-any-return]


def place_of(error: BaseException, path: Path) -> str:
    """The last line of the user's file, or of a module beside it, that led to the error."""
    frames = [(Path(frame.filename), frame.lineno) for frame in traceback.extract_tb(error.__traceback__)]
    theirs = [(file, line) for file, line in frames if file == path or file.parent == path.parent]
    return f"{theirs[-1][0].name}, line {theirs[-1][1]}" if theirs else path.name

"""Replacing files so that a reader finds each one old or new, and whole, whenever the writer is cut short."""

import contextlib
import os
from collections.abc import Mapping
from pathlib import Path


def replace_files(contents: Mapping[Path, bytes]) -> None:
    """All are written before any is replaced. Raises `OSError`."""
    partials = {path: path.with_name(f".{path.name}.{os.getpid()}.partial") for path in contents}
    try:
        for path, partial in partials.items():
            with partial.open("wb") as file:
                file.write(contents[path])
                file.flush()
                os.fsync(file.fileno())
        for path, partial in partials.items():
            partial.replace(path)  # a program that has the old file open or loaded keeps it
    finally:
        for partial in partials.values():
            with contextlib.suppress(OSError):
                partial.unlink()

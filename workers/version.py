"""Which code a worker runs."""

import functools
from pathlib import Path

from farm.records.digest import digest


@functools.cache
def code_key() -> str:
    """A key of all the code that runs on a worker. It changes with any upgrade, released or not."""
    root = Path(__file__).parents[2]
    paths = [
        path
        for package in ("kernelgen", "ptxopt", "farm/records", "farm/targets", "farm/workers")
        for path in sorted((root / package).rglob("*"))
    ]
    suffixes = (".py", ".c", ".h", ".ptx", ".jinja", ".cu", ".wat")
    return digest([path.read_bytes() for path in paths if path.suffix in suffixes])

"""Which code a worker runs."""

import functools

from farm.records.digest import digest
from farm.workers.sandbox.lifeline import ROOT


@functools.cache
def code_key() -> str:
    """A key of all the code that runs on a worker. It changes with any upgrade, released or not."""
    paths = [
        path
        for package in ("kernelgen", "ptxopt", "farm/records", "farm/targets", "farm/workers")
        for path in sorted((ROOT / package).rglob("*"))
    ]
    suffixes = (".py", ".c", ".h", ".ptx", ".jinja", ".cu", ".wat")
    return digest([path.read_bytes() for path in paths if path.suffix in suffixes])

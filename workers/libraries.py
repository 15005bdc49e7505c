"""The versions of the packages that a kernel in Python imports. Ask only in a sandbox that is then discarded."""

import contextlib
import importlib
import importlib.metadata
import sys
from collections.abc import Sequence

from farm.records.errors import FarmError

_COMPUTING = ("cupy", "numba", "torch", "triton")  # they count even if only another package imports them
_OF_ARRAYS = ("cupy", "torch")


def _version(name: str) -> str:
    if isinstance(own := getattr(sys.modules[name], "__version__", None), str):
        return own
    with contextlib.suppress(KeyError, importlib.metadata.PackageNotFoundError):
        return importlib.metadata.version(importlib.metadata.packages_distributions()[name][0])
    return ""


def versions(libraries: Sequence[str]) -> list[str]:
    """Of those that can be imported, since a function may do without one."""
    failures = {}
    for name in libraries:
        try:
            importlib.import_module(name)
        except Exception as error:
            failures[name] = f"the function needs {name}, which cannot be imported: {error}"
    present = sorted({*libraries, *_COMPUTING} & sys.modules.keys() - failures.keys()) if libraries else []
    if (missing := [failures[name] for name in _OF_ARRAYS if name in failures]) and not {*present} & {*_OF_ARRAYS}:
        raise FarmError(missing[0])
    return [f"{name} {_version(name)}".strip() for name in present]

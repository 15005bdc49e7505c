"""Makes `db`, `search`, `workers` and `records` mean the farm's packages while the farm runs.

They are common names. A user's script may sit beside a `db.py`, and may import it: then that script must
get its module and the farm must get its package. This module can import none of them itself.
"""

import contextlib
import sys
import threading
from collections.abc import Iterator
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType

PACKAGES = ("db", "kernelgen", "ptxopt", "records", "search", "workers")

_ROOT = Path(__file__).parents[1]
_lock = threading.Lock()
_depth = 0
_ours: dict[str, ModuleType] = {}  # set aside between calls
_theirs: dict[str, ModuleType] = {}  # set aside during them


class _Finder:
    @staticmethod
    def find_spec(name: str, *_: object) -> ModuleSpec | None:
        return PathFinder.find_spec(name, [str(_ROOT)]) if name in PACKAGES else None


def _is_ours(package: str, origin: str | None) -> bool:
    return origin is not None and Path(origin).resolve() == (_ROOT / package / "__init__.py").resolve()


def _take_out(package: str) -> dict[str, ModuleType]:
    return {name: sys.modules.pop(name) for name in list(sys.modules) if name.partition(".")[0] == package}


def _enter() -> None:
    for package in PACKAGES:
        if package in sys.modules and not _is_ours(package, getattr(sys.modules[package], "__file__", None)):
            _theirs.update(_take_out(package))
    sys.modules.update(_ours)
    _ours.clear()
    sys.meta_path.insert(0, _Finder)


def _leave() -> None:
    sys.meta_path.remove(_Finder)
    for package in PACKAGES:
        found = PathFinder.find_spec(package)
        if package in _theirs or (found is not None and found.origin and not _is_ours(package, found.origin)):
            _ours.update(_take_out(package))
    sys.modules.update(_theirs)
    _theirs.clear()


@contextlib.contextmanager
def own_packages() -> Iterator[None]:
    global _depth
    with _lock:
        if (_depth := _depth + 1) == 1:
            _enter()
    try:
        yield
    finally:
        with _lock:
            if (_depth := _depth - 1) == 0:
                _leave()

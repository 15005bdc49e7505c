"""Imports a file with the modules beside it, apart from any others of their names that the process has."""

import builtins
import importlib
import importlib.machinery
import importlib.util
import itertools
import sys
import types
from collections.abc import Sequence
from pathlib import Path
from typing import Any

_numbers = itertools.count()
_first: dict[Path, types.ModuleType] = {}


class _Package:
    """A folder as a package with a name of its own, in which `import x` finds the folder's `x` first."""

    def __init__(self, folder: Path) -> None:
        self.name, self._folder = f"kernelfarm_function_{next(_numbers)}", folder
        self._builtins = {**vars(builtins), "__import__": self._import}
        spec = importlib.machinery.ModuleSpec(self.name, None, is_package=True)
        spec.submodule_search_locations = [str(folder)]
        sys.modules[self.name] = importlib.util.module_from_spec(spec)

    def _import(self, name: str, scope: Any = None, own: Any = None, fromlist: Any = (), level: int = 0) -> Any:
        top = name.partition(".")[0]
        found = None if level else importlib.machinery.PathFinder.find_spec(top, [str(self._folder)])
        # As in Python itself, a folder with no __init__.py gives way to an installed package.
        if not found or not (found.origin or not importlib.util.find_spec(top)):
            return builtins.__import__(name, scope, own, fromlist, level)
        module = builtins.__import__(f"{self.name}.{name}", scope, own, fromlist)
        return module if fromlist else sys.modules[f"{self.name}.{top}"]

    def loader(self, name: str, path: str) -> importlib.machinery.SourceFileLoader:
        own = self._builtins

        class Loader(importlib.machinery.SourceFileLoader):
            def exec_module(self, module: types.ModuleType) -> None:
                vars(module)["__builtins__"] = own
                super().exec_module(module)

        return Loader(name, path)


class _Finder:
    def __init__(self) -> None:
        self.packages: dict[str, _Package] = {}

    def find_spec(self, name: str, path: Sequence[str] | None, target: Any = None) -> Any:
        if (package := self.packages.get(name.partition(".")[0])) is None:
            return None
        spec = importlib.machinery.PathFinder.find_spec(name, path)
        if spec and spec.origin and spec.origin.endswith(".py"):
            spec.loader = package.loader(name, spec.origin)
        return spec


_finder = _Finder()


def import_apart(path: Path) -> types.ModuleType:
    """Each call runs the files anew. If they can run only once in a process, as `torch.library.define` can, it gives
    the module of the first call."""
    if _finder not in sys.meta_path:
        sys.meta_path.insert(0, _finder)
    package = _Package(path.parent)
    _finder.packages[package.name] = package
    name = f"{package.name}.{path.stem.replace('.', '_')}"
    spec = importlib.util.spec_from_file_location(name, path, loader=(loader := package.loader(name, str(path))))
    assert spec is not None
    sys.modules[name] = module = importlib.util.module_from_spec(spec)
    try:
        loader.exec_module(module)
    except Exception:
        if path not in _first:
            raise
        return _first[path]
    _first.setdefault(path, module)
    return module


def forget_all() -> None:
    """Let go of the imported files, whose globals may hold much memory."""
    kept = {module.__name__.partition(".")[0] for module in _first.values()}
    gone = _finder.packages.keys() - kept
    for name in [name for name in sys.modules if name.partition(".")[0] in gone]:
        del sys.modules[name]
    for name in gone:
        del _finder.packages[name]

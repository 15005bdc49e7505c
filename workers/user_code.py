"""Runs a function from a user's Python file. Do that only in a sandbox that is then discarded."""

import contextlib
import functools
import importlib.util
import inspect
import os
import pickle
import site
import sys
import sysconfig
import traceback
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from farm.records.digest import file_digests
from farm.records.errors import FarmError
from farm.records.user_function import UserFunction
from farm.workers.sandbox.lifeline import PACKAGES, ROOT

_LIBRARIES = ("cupy", "numpy", "scipy", "torch", "triton")
_PICKLED_CODE = "<dynamic-code>"  # what cloudpickle puts in the place of a function's file


def load_function(key: str, path: Path, name: str) -> Callable[..., Any]:
    """`key` is the spec's that names it."""
    os.chdir(path.parent)
    sys.path.insert(0, str(path.parent))
    sys.dont_write_bytecode = True  # bytecode is keyed by size and second, so a quick edit would be missed
    spec = importlib.util.spec_from_file_location(f"kernelfarm_{key}", path)
    assert spec is not None and spec.loader is not None
    sys.modules[spec.name] = loaded = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(loaded)
    if not callable(function := getattr(loaded, name, None)):
        raise FarmError(f"{key}: {path.name} defines no function {name!r}")
    return function  # type: ignore[no-any-return]


def unpickled(function: UserFunction) -> Callable[..., Any]:
    assert function.pickled is not None
    sys.path += [folder for folder in function.import_path if folder not in sys.path]
    return pickle.loads(function.pickled)  # type: ignore[no-any-return]


@functools.cache
def _loaded(key: str, function: UserFunction) -> Callable[..., Any]:
    """Loaded once for all data sets, since its imports may take seconds."""
    return load_function(key, function.path, function.name) if function.pickled is None else unpickled(function)


@contextlib.contextmanager
def using(key: str, function: UserFunction, hint: str = "") -> Iterator[Callable[..., Any]]:
    """The function, with what it raises turned into a `FarmError`. The `hint` goes with a `TypeError`."""
    try:
        if function.pickled is None:
            os.chdir(function.path.parent)
        yield _loaded(key, function)
    except FarmError:
        raise
    except (Exception, SystemExit) as error:
        cause = f"{type(error).__name__}: {error}{hint * isinstance(error, TypeError)}"
        raise FarmError(f"{key}: {place_of(error, function.path)}: {cause}") from None


def call(key: str, function: UserFunction, keywords: Mapping[str, Any]) -> Any:
    """With those of the keywords that it takes."""
    with using(key, function, f"; it is called with the keywords {', '.join(keywords)}") as loaded:
        return loaded(**taken_by(loaded, keywords))


def taken_by(function: Callable[..., Any], keywords: Mapping[str, Any]) -> dict[str, Any]:
    taken = inspect.signature(function).parameters
    takes_all = any(each.kind is each.VAR_KEYWORD for each in taken.values())
    return {name: value for name, value in keywords.items() if takes_all or name in taken}


@functools.cache
def installed_folders() -> tuple[str, ...]:
    """Of Python's own modules, installed packages and the farm, each with a slash at its end."""
    installed = [sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages()]
    installed += [path for path in sys.path if path.endswith("-packages")]  # another environment's, through a .pth file
    # Packages also lie elsewhere on the path: after `pip install --target`, or as a build from source.
    for folder in map(Path, filter(None, sys.path)):
        names = {*_LIBRARIES, *(path.name.partition("-")[0] for path in folder.glob("*.dist-info"))}
        is_apart = not any(folder.is_relative_to(each) for each in installed)
        installed += [str(folder / name) for name in sorted(names) if is_apart and (folder / name).is_dir()]
    return tuple(f"{folder}/" for folder in (*installed, *(ROOT / name for name in PACKAGES)))


@contextlib.contextmanager
def files_read() -> Iterator[dict[str, str | None]]:
    """By its end the dict has the digests of the files that Python code has read, and not written, within it.

    Python's own files, installed packages and the system's settings are left out.
    """
    read, written, found = set[str](), set[str](), dict[str, str | None]()

    def note(event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open" and not isinstance(arguments[0], int):
            is_read = arguments[2] & os.O_ACCMODE == os.O_RDONLY
            (read if is_read else written).add(os.path.abspath(os.fsdecode(arguments[0])))
        elif event == "os.rename":
            written.add(os.path.abspath(os.fsdecode(arguments[1])))

    sys.addaudithook(note)  # it cannot be removed, but the process is soon discarded
    yield found
    # Where a module has bytecode, its source is not opened.
    read = {importlib.util.source_from_cache(path) if "/__pycache__/" in path else path for path in read - written}
    skipped = (*installed_folders(), "/proc/", "/sys/", "/dev/", "/etc/", "/usr/share/")
    theirs = sorted(path for path in read if not path.startswith(skipped) or path.startswith("/dev/shm/"))
    found.update({path: content for path, content in file_digests(theirs).items() if content})


def place_of(error: BaseException, path: Path) -> str:
    """The last line of the user's file, or of a module beside it, that led to the error."""
    frames = [
        (path if frame.filename == _PICKLED_CODE else Path(frame.filename), frame.lineno)
        for frame in traceback.extract_tb(error.__traceback__)
    ]
    theirs = [(file, line) for file, line in frames if file == path or file.parent == path.parent]
    return f"{theirs[-1][0].name}, line {theirs[-1][1]}" if theirs else path.name

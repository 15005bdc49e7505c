"""The user's function as the files of a build, and back."""

import contextlib
import json
import os
import pickle
import platform
import sys
import tempfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from farm.records.candidate import Config
from farm.records.digest import digest
from farm.records.errors import FarmError
from farm.targets.python import ArrayKind
from farm.targets.python.importing import import_apart

DESCRIPTION, PICKLE, SOURCE = "function.json", "function.pickle", "source/"


def python_version() -> str:
    """A pickled function is bytecode, which changes with it."""
    return ".".join(platform.python_version_tuple()[:2])


@dataclass(frozen=True)
class Description:
    """What `function.json` holds. `module` is the pickle, or the one of the files below `source/` that has `entry`."""

    key: str
    module: str
    entry: str
    arrays: ArrayKind
    python: str = ""  # that pickled it
    file: str = ""  # the name of the file in which a pickled function was written
    import_path: list[str] = field(default_factory=list)  # where the modules are that the pickle only names
    config: Config = field(default_factory=dict)

    def dumps(self) -> bytes:
        return json.dumps(vars(self), indent=2).encode() + b"\n"

    @classmethod
    def of(cls, files: Mapping[str, bytes]) -> "Description":
        return cls(**json.loads(files[DESCRIPTION]))


def unpacked(files: Mapping[str, bytes], parent: Path) -> Path:
    """A folder with the source. The same files get the same folder, since torch rebuilds an extension that moves."""
    sources = {name.removeprefix(SOURCE): each for name, each in files.items() if name.startswith(SOURCE)}
    if not (folder := parent / f"function-{digest(sources)}").exists():
        partial = Path(tempfile.mkdtemp(dir=parent))
        for name, content in sources.items():
            if not (path := partial / name).resolve().is_relative_to(partial.resolve()):
                raise FarmError(f"the file {SOURCE}{name} lies outside the function's folder")
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content)
        with contextlib.suppress(OSError):  # another process was quicker
            partial.rename(folder)
    return folder


def imported(files: Mapping[str, bytes], folder: Path) -> Callable[..., Any]:
    """A new copy, with globals of its own, so that what one config caches there never serves another."""
    description = Description.of(files)
    if description.module != PICKLE:
        module = import_apart(folder / description.module.removeprefix(SOURCE))
        if not callable(function := getattr(module, description.entry, None)):
            raise FarmError(f"entry: {Path(description.module).name} defines no function {description.entry!r}")
        return function  # type: ignore[no-any-return]
    if description.python != python_version():
        raise FarmError(
            f"the function was pickled by Python {description.python}, and this is {python_version()}; "
            "tune it here, or name its file with `source` and `entry`"
        )
    sys.path += [each for each in description.import_path if each not in sys.path and os.path.isdir(each)]
    return pickle.loads(files[PICKLE])  # type: ignore[no-any-return]

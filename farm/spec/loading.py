"""Loads a kernel from a spec: it reads the source, and finds the data and the functions that the spec names."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from farm.files.reading import locate
from farm.records.errors import FarmError, blaming
from farm.records.user_function import UserFunction
from farm.spec.kernel import Kernel
from farm.spec.reading import read_toml
from farm.spec.reference import find_reference
from farm.spec.schema import Spec, flattened
from farm.spec.sources import gather
from farm.targets import TARGETS


def _function(spec: Spec, key: str, folder: Path) -> UserFunction | None:
    if callable(given := getattr(spec, key)):
        from farm.workers.pickling import pickled_function

        return pickled_function(key, given)
    return None if given is None else find_reference(folder, given, key)


def load_kernel(given: str | os.PathLike[str] | Mapping[str, Any] | Spec) -> Kernel:
    """From a TOML file, or from its keys. Paths among those are relative to the working directory."""
    if isinstance(given, str | os.PathLike):
        if (path := Path(given)).suffix.lower() == ".py":
            raise FarmError(f"{path} is a script, and no spec; `farm tune`, `farm check` and sweeps take scripts")
        return _loaded(read_toml(path, Spec), path.absolute().parent, path)
    if not isinstance(given, Mapping | Spec):
        raise FarmError(f"a spec is a path, a dict or a farm.Spec, not a {type(given).__name__}")
    return _loaded(given if isinstance(given, Spec) else Spec(**given), Path.cwd(), None)


def _loaded(spec: Spec, folder: Path, path: Path | None) -> Kernel:
    source = generator = packed = None
    with blaming(path or spec.name):
        if spec.op:
            from farm.spec.generator import load_generator  # a hand-written kernel need not load the compiler

            files = list((generator := load_generator(spec, folder)).files)
        elif TARGETS[spec.target].can("keywords"):
            from farm.spec.function import FunctionKernel, pack

            files = list((packed := pack(spec, folder)).paths)
        else:
            source, files = gather(folder, spec.source, spec.flags, spec.macro_texts, spec.code)
        functions = {key: found for key in ("reference", "inputs", "verify") if (found := _function(spec, key, folder))}
    data = {name: locate(folder, arg.file) for name, arg in flattened(spec.args) if arg.file}
    files += [*filter(None, [path]), *data.values(), *(file for each in functions.values() for file in each.files)]
    if packed:
        return FunctionKernel(spec, packed, data=data, **functions, path=path, files=files)
    return Kernel(spec, source=source, generator=generator, data=data, **functions, path=path, files=files)

"""A user's operators: each public function of a Python file defines the operator of its name."""

import inspect
import sys
import types
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from farm.files.reading import read_utf8
from farm.records.errors import FarmError
from farm.workers.user_code import place_of
from kernelgen.compute.tensor import Tensor
from kernelgen.errors import DefinitionError
from kernelgen.graph.nodes import Node
from kernelgen.onnx.reading import Definition

_MAX_BYTES = 8 << 20


def _blamed(error: BaseException, path: Path) -> str:
    exact = error.place if isinstance(error, DefinitionError) else None
    place = f"{Path(exact[0]).name}, line {exact[1]}" if exact else place_of(error, path)
    return f"{place}: {error if isinstance(error, DefinitionError) else f'{type(error).__name__}: {error}'}"


def _definition(function: Callable[..., Any], path: Path) -> Definition:
    def define(node: Node, tensors: Sequence[Tensor | None]) -> Sequence[Tensor]:
        try:
            made = function(*tensors, **node.attributes)
        except (Exception, SystemExit) as error:
            raise DefinitionError(_blamed(error, path)) from None
        return [made] if isinstance(made, Tensor) else made

    return define


def _module(path: Path, name: str) -> types.ModuleType:
    text, module = read_utf8(path, _MAX_BYTES), types.ModuleType(name)
    module.__file__, sys.modules[name] = str(path), module
    sys.path.append(str(path.parent))  # last, so that no file beside it can take the place of one of ours
    try:
        exec(compile(text, str(path), "exec"), vars(module))
    except (Exception, SystemExit) as error:
        raise FarmError(_blamed(error, path)) from None
    return module


def custom_operators(paths: Sequence[Path]) -> dict[tuple[str, str], Definition]:
    """A function gets the node's inputs in order, and its attributes as keywords. This runs the user's code."""
    found: dict[tuple[str, str], Definition] = {}
    for number, path in enumerate(dict.fromkeys(path.absolute() for path in paths)):
        try:
            if path.suffix.lower() != ".py":
                raise FarmError(f"{path} is not a Python file; name a C or CUDA function in one, with kg.external")
            module = _module(path, f"kernelfarm_custom_{number}")
        except FarmError as error:
            raise FarmError(f"--custom: {error}") from None
        for name, function in inspect.getmembers(module, inspect.isfunction):
            if function.__module__ == module.__name__ and not name.startswith("_"):
                if ("", name) in found:
                    raise FarmError(f"--custom: {path} defines {name}, as another file does")
                found["", name] = _definition(function, path)
    return found

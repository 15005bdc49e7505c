"""A model's custom operator that is a user's C or CUDA function."""

import numbers
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from kernelgen.compute.tensor import Tensor, placeholder
from kernelgen.compute.value import Value
from kernelgen.errors import DefinitionError


@dataclass(frozen=True, eq=False)
class External:
    """A user's C or CUDA function, called with the arguments (as int64_t or float) and then the outputs."""

    arguments: tuple[Tensor | Value | int | float, ...]  # a `Value` is a run-time size
    outputs: tuple[tuple[tuple[int, ...], str], ...]  # shapes and dtypes
    sources: Mapping[str, tuple[Path, str]]  # by language: the file, and the function's name
    grid: tuple[Any, Any, Any]  # numbers, or run-time sizes
    block: tuple[Any, Any, Any]
    failure: str = ""  # if the C function returns an int: what any but 0 means


@dataclass(frozen=True, eq=False, repr=False)
class Returned(Tensor):
    """An output of a user's C or CUDA function: `place` is its position among the outputs."""

    function: External = field(kw_only=True)
    place: int = field(kw_only=True)


def _source(folder: Path, language: str, written: Any) -> tuple[Path, str]:
    file, _, name = str(written).rpartition(":")
    if not file or not name.isascii() or not name.isidentifier():
        raise DefinitionError(f'{language}={written!r} is not "FILE:FUNCTION"')
    if not (path := folder / file.replace("\\", "/")).is_file():
        raise DefinitionError(f"{path} does not exist")
    return path, name


def _extent(name: str, given: Any) -> tuple[Any, Any, Any]:
    sizes = list(given) if isinstance(given, Sequence) else [given]
    if not 0 < len(sizes) <= 3 or not all(
        size.is_size if isinstance(size, Value) else isinstance(size, numbers.Integral) and 0 < int(size) < 2**31
        for size in sizes
    ):
        raise DefinitionError(f"`{name}` must be one to three positive whole numbers, not {given!r:.60}")
    x, y, z = [*(size if isinstance(size, Value) else int(size) for size in sizes), 1, 1][:3]
    return x, y, z


def _argument(given: Any) -> Tensor | Value | int | float:
    if isinstance(given, Tensor) or (isinstance(given, Value) and given.is_size):
        return given
    if isinstance(given, numbers.Integral) and -(2**63) <= int(given) < 2**63:
        return int(given)
    if isinstance(given, numbers.Real) and not isinstance(given, numbers.Integral):
        return float(given)
    raise DefinitionError(f"an argument of kg.external is a tensor, an int64 or a float, not {given!r:.60}")


def external(
    arguments: Sequence[Any],
    outputs: Sequence[tuple[Sequence[int], Any]],
    *,
    c: str | None = None,
    cuda: str | None = None,
    grid: Sequence[int] | int = 1,
    block: Sequence[int] | int = 1,
) -> list[Tensor]:
    """The outputs, each of a shape and a dtype, of a function "FILE:FUNCTION". Paths start at the caller's file."""
    folder = Path(sys._getframe(1).f_code.co_filename).absolute().parent
    sources = {language: _source(folder, language, text) for language, text in (("c", c), ("cuda", cuda)) if text}
    if not sources:
        raise DefinitionError('kg.external needs c="FILE.c:FUNCTION", cuda="FILE.cu:FUNCTION", or both')
    if not outputs or not all(isinstance(each, Sequence) and len(each) == 2 for each in outputs):
        raise DefinitionError("the outputs of kg.external are a list of (shape, dtype)")
    made = [placeholder(shape, dtype, name="result") for shape, dtype in outputs]
    kinds = tuple((each.shape, each.dtype) for each in made)
    function = External(
        tuple(map(_argument, arguments)), kinds, sources, _extent("grid", grid), _extent("block", block)
    )
    return [
        Returned(each.name, each.shape, each.dtype, each.buffer, function=function, place=place)
        for place, each in enumerate(made)
    ]

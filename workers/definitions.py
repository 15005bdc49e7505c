"""Calls an operator's function at a shape, and gives what it defines as JSON."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from farm.records.candidate import assignments
from farm.records.decision_tree import box_text
from farm.records.errors import FarmError
from farm.workers.user_code import load_function, place_of
from kernelgen.compiler import deep_recursion
from kernelgen.compute.tensor import size
from kernelgen.compute.tracing import trace
from kernelgen.errors import DefinitionError

OpenShape = Mapping[str, int | str | tuple[int, int]]  # a range stands for a size that is given at run time


def define(
    function: Callable[..., Any],
    name: str,
    shape: OpenShape,
    dtype: str | None,
    options: Mapping[str, Any],
    path: Path | None,
) -> str:
    """A function that has a parameter `dtype` gets the spec's."""
    signature = inspect.signature(function)
    takes_dtype = "dtype" in signature.parameters
    takes_any = any(each.kind is each.VAR_KEYWORD for each in signature.parameters.values())
    free = [each for each in signature.parameters if each not in (*shape, "dtype")]
    if unknown := [key for key in options if key in (*shape, "dtype") or not (key in free or takes_any)]:
        raise FarmError(f"options: {name} has no option {unknown[0]!r}; it has {', '.join(free) or 'none'}")
    given: dict[str, Any] = {**shape, **options, **({"dtype": dtype} if dtype and takes_dtype else {})}
    try:
        signature.bind(**given)
    except TypeError as error:
        wanted = (
            ", ".join(key for key, its in signature.parameters.items() if its.default is its.empty and key != "dtype")
            or "none"
        )
        has = f"the shape has {', '.join(shape)}" if shape else "give `shapes`, or a shape to tune at"
        raise FarmError(f"op: the shape variables of {name} are {wanted}, but {has} ({error})") from None
    ranges = {name: each for name, each in shape.items() if isinstance(each, tuple)}
    fixed = {name: each for name, each in shape.items() if not isinstance(each, tuple)}
    at = ",".join(filter(None, [box_text(ranges), assignments(fixed)]))
    try:
        with deep_recursion():
            sizes = {name: size(name, *ends) for name, ends in ranges.items()}
            operator = trace(function(**given | sizes), list(sizes.values()))
            text = operator.to_json()
    except (Exception, SystemExit) as error:
        place = name
        if path is not None:
            exact = error.place if isinstance(error, DefinitionError) else None
            place = f"{Path(exact[0]).name}, line {exact[1]}" if exact else place_of(error, path)
            if place == path.name and hasattr(function, "__code__"):  # what it returned is at fault
                place += f", line {function.__code__.co_firstlineno}"
        cause = str(error) if isinstance(error, DefinitionError) else f"{type(error).__name__}: {error}"
        raise FarmError(f"op: {place}: {cause}{f' (at {at})' * bool(shape)}") from None
    if dtype and not takes_dtype and dtype not in (dtypes := sorted({each.dtype for each in operator.arguments})):
        raise FarmError(
            f"dtype: it is {dtype}, but the tensors of {name} are {', '.join(dtypes)}; "
            "give the function a parameter `dtype`, or leave the key out"
        )
    return text


def define_from_file(
    path: Path, name: str, shapes: Sequence[OpenShape], dtype: str | None, options: Mapping[str, Any]
) -> list[str]:
    """This runs the user's code."""
    try:
        function = load_function("op", path, name)
    except FarmError:
        raise
    except (Exception, SystemExit) as error:
        raise FarmError(f"op: {place_of(error, path)}: {type(error).__name__}: {error}") from None
    return [define(function, name, shape, dtype, options, path) for shape in shapes]

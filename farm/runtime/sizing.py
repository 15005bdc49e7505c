"""Fits a binary's args, launches and scratch memory to one shape of its range."""

import contextlib
import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

from farm.records.decision_tree import Sizes
from farm.records.export import Export
from farm.records.job import Build, BuildJob
from farm.records.kernel import is_inexact
from farm.records.ranges import WHEN, Sizing
from farm.search.expression import Expression, ExpressionError

Sized = TypeVar("Sized", Build, BuildJob, Export)

parsed = functools.lru_cache(4096)(Expression)


def takes(sizing: Sizing, sizes: Sizes) -> bool:
    """`sizes` has the dynamic variables, and no others."""
    try:
        return (sizing.only is None or sizes in sizing.only) and all(parsed(text)(sizes) for text in sizing.requires)
    except ExpressionError:
        return False


def with_value(whole: Any, path: Sequence[str], value: Any) -> Any:
    """A copy of nested records, mappings and sequences, with another value at the end of the path."""
    if not path:
        return value
    step, *rest = path
    if isinstance(whole, Mapping):
        return {**whole, step: with_value(whole.get(step), rest, value)}
    if isinstance(whole, Sequence):
        return (*whole[: int(step)], with_value(whole[int(step)], rest, value), *whole[int(step) + 1 :])
    return dataclasses.replace(whole, **{step: with_value(getattr(whole, step), rest, value)})


def _with_number(sized: Sized, path: Sequence[str], number: Any) -> Sized:
    is_real = path[-1] == "value" and is_inexact(sized.args[int(path[1])].dtype)
    changed: Sized = with_value(sized, path, float(number) if is_real else int(number))
    return changed


def fitted(sized: Sized, sizing: Sizing, sizes: Sizes) -> Sized:
    """At a shape that it `takes`. The launches whose conditions fail there are left out."""
    paths = {tuple(path.split("/")): parsed(text) for path, text in sizing.formulas.items()}
    idle = {path[:2] for path, condition in paths.items() if path[-1] == WHEN and not condition(sizes)}
    for path, formula in paths.items():
        if path[-1] != WHEN and path[:2] not in idle:
            sized = _with_number(sized, path, formula(sizes))
    launches = tuple(each for at, each in enumerate(sized.launches) if ("launches", str(at)) not in idle)
    return dataclasses.replace(sized, launches=launches)


def with_numbers_at(sized: Sized, sizing: Sizing, sizes: Sizes) -> Sized:
    """With all of its launches, at any shape. Where a formula gives no usable number there, 1 stands in."""
    for path, text in sizing.formulas.items():
        if (steps := path.split("/"))[-1] != WHEN:
            number = 1
            with contextlib.suppress(ExpressionError):
                number = parsed(text)(sizes)
            sized = _with_number(sized, steps, number if steps[-1] == "value" else max(number, 1))
    return sized

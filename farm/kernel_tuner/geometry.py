"""A config's grid, block and shared memory, from `problem_size`, `grid_div_*`, `block_size_names` and `smem_args`."""

import math
import numbers
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from farm.kernel_tuner.errors import ArgumentError
from farm.kernel_tuner.parameters import Params, evaluated
from farm.records.kernel import Geometry

_BLOCK_NAMES, _UNTUNED_BLOCK = ("block_size_x", "block_size_y", "block_size_z"), (256, 1, 1)


def _block_names(given: Sequence[str] | None, parameters: Sequence[str]) -> list[str]:
    if given is None:
        spelt = {name.lower(): name for name in parameters}
        return [name if name in parameters else spelt.get(name, name) for name in _BLOCK_NAMES]
    if isinstance(given, str) or len(given) > 3 or not all(isinstance(name, str) for name in given):
        raise ArgumentError(f"block_size_names: it must be a list of up to three names, not {given!r}")
    return [*given, *_BLOCK_NAMES[len(given) :]]


def _number(argument: str, given: Any, params: Params, least: int = 1) -> float:
    value = evaluated(argument, given, params)
    if not isinstance(value, numbers.Real) or not least <= float(value) < math.inf:
        raise ArgumentError(f"{argument}: {given!r:.80} must give a number of at least {least}, not {value!r:.80}")
    return int(float(value)) if isinstance(given, str) else float(value)


def _divisor(argument: str, given: Any, params: Params) -> float:
    if np.iterable(given) and not isinstance(given, str):
        return math.prod(_divisor(argument, each, params) for each in given)
    return _number(argument, given, params)


class ScriptGeometry:
    """How a script sizes its launch."""

    def __init__(
        self,
        problem_size: Any,
        divisors: Sequence[Any],
        block_size_names: Sequence[str] | None,
        smem_args: Mapping[str, Any] | None,
        parameters: Sequence[str],
    ) -> None:
        if smem_args is not None and (not isinstance(smem_args, Mapping) or smem_args.keys() - {"size"}):
            raise ArgumentError('smem_args: it must be a dict with the one key "size"')
        self.problem_size, self._divisors, self._shared = problem_size, divisors, (smem_args or {}).get("size", 0)
        self.block_names = _block_names(block_size_names, parameters)
        # As a spec writes it.
        self.block = [
            name if name in parameters else usual for name, usual in zip(self.block_names, _UNTUNED_BLOCK, strict=True)
        ]

    def at(self, params: Params) -> Geometry:
        sizes = (
            evaluated("problem_size", self.problem_size, params) if callable(self.problem_size) else self.problem_size
        )
        sizes = list(sizes) if np.iterable(sizes) and not isinstance(sizes, str) else [sizes]
        if not 1 <= len(sizes) <= 3:
            raise ArgumentError(f"problem_size: it has {len(sizes)} dimensions, and may have one to three")
        x, y, z = (
            math.ceil(
                _number("problem_size", size, params)
                / _divisor(f"grid_div_{axis}", params.get(name, 1) if divisor is None else divisor, params)
            )
            for axis, size, divisor, name in zip("xyz", [*sizes, 1, 1], self._divisors, self.block_names, strict=False)
        )
        width, height, depth = (int(_number("tune_params", each, params)) for each in self.block)
        return Geometry((x, y, z), (width, height, depth), int(_number("smem_args", self._shared, params, least=0)))

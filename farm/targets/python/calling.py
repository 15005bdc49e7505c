"""Calls the function with a config, and puts the arrays that it returns in their outputs."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from farm.records.candidate import Config
from farm.records.kernel import Arg
from farm.records.measurement import CandidateError
from farm.targets.python.arrays import Arrays, address_of, dtype_name, is_array
from farm.targets.python.signature import signature_of, takes_outputs
from farm.workers.arrays import dtype_of


class Bound:
    """The function with one config. `passed` are the args that it takes."""

    def __init__(self, function: Callable[..., Any], config: Config, args: Sequence[Arg]) -> None:
        self.function, self.config = function, config
        takes_all = takes_outputs(signature_of(function), {arg.name: arg.role for arg in args}, config)
        self.passed = [arg for arg in args if takes_all or arg.role != "out"]
        self.outputs = [arg for arg in args if arg.is_output]
        self._owed = [arg for arg in self.outputs if arg not in self.passed]

    def results(self, returned: Any, values: Mapping[str, Any]) -> dict[Arg, Any]:
        """The outputs that a call has returned, rather than written to their arrays in `values`."""
        found = self._by_output(returned, values)
        if missing := [arg.name for arg in self._owed if arg not in found]:
            what = "None" if returned is None else f"a {type(returned).__name__} without it"
            raise _wrong(f"it takes no argument for the output {missing[0]}, and returned {what}")
        for arg, array in found.items():
            if dtype_name(array) != arg.dtype:
                raise _wrong(f"it returned {arg.name} as {dtype_name(array)}, but the spec has {arg.dtype}")
            if [size for size in array.shape if size != 1] != [size for size in arg.shape or () if size != 1]:
                raise _wrong(f"it returned {arg.name} in the shape {tuple(array.shape)}, but the spec has {arg.shape}")
        return found

    def deliver(self, returned: Any, values: Mapping[str, Any], arrays: Arrays) -> None:
        for arg, array in self.results(returned, values).items():
            arrays.assign(values[arg.name], array)

    def _by_output(self, returned: Any, values: Mapping[str, Any]) -> dict[Arg, Any]:
        named = {arg.name: arg for arg in self.outputs}
        if isinstance(returned, Mapping):
            pairs = [(named[name], each) for name, each in returned.items() if name in named]
        else:
            items = list(returned) if isinstance(returned, tuple | list) else [returned]
            if not any(self._is_new(each, values) for each in items):
                return {}
            choices = (self.outputs, [arg for arg in self.outputs if arg.role == "out"])
            if (fitting := next((each for each in choices if len(each) == len(items)), None)) is None:
                raise _wrong(f"it returned {len(items)} values, but its outputs are {', '.join(named)}")
            pairs = list(zip(fitting, items, strict=True))
        return {arg: _as_array(arg, each) for arg, each in pairs if self._is_new(each, values)}

    def _is_new(self, value: Any, values: Mapping[str, Any]) -> bool:
        """A launch's handle or a status is no result, and nor is the array that an in-place operation gives back."""
        if not is_array(value):
            return bool(self._owed) and isinstance(value, int | float | complex | np.generic)
        written = (arg for arg in self.outputs if arg in self.passed)
        return not any(0 <= address_of(value) - address_of(values[arg.name]) < arg.nbytes for arg in written)


def _as_array(arg: Arg, value: Any) -> Any:
    return value if is_array(value) else np.array(value, None if isinstance(value, np.generic) else dtype_of(arg.dtype))


def _wrong(message: str) -> CandidateError:
    return CandidateError("wrong_result", message)


def scalar_value(arg: Arg, value: Any) -> Any:
    """As Python's own number, which is what Triton and torch take."""
    return np.array(value, dtype_of(arg.dtype)).item()

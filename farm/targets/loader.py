"""The base classes of loaders, which plan the calls of an exported kernel."""

import contextlib
import sys
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from farm.records.errors import FarmError
from farm.records.export import Export
from farm.records.kernel import Arg
from farm.records.measurement import CandidateError
from farm.targets import binding
from farm.targets.binding import Call
from farm.targets.plan import Plan, Planner, Step, torch_dtype
from farm.workers.arrays import Array, as_array, as_bytes, dtype_of

Allocator = Callable[[tuple[int, ...], np.dtype[Any]], Any]  # as `cupy.empty`


class Loader(ABC):
    """One exported binary. The static methods serve to choose among several."""

    @abstractmethod
    def __init__(self, export: Export) -> None: ...

    @abstractmethod
    def plan(self, call: Call, allocator: Allocator | None) -> Plan:
        """`call.export` has this loader's files, but may be at another shape. `allocator` gives device arrays."""

    @staticmethod
    def parameters(export: Export, count: int) -> list[Arg]:
        """The args that so many values of a caller stand for."""
        return binding.parameters(export, count)

    @staticmethod
    def device_names(gpu: int | None) -> list[str]:
        """The names of the devices that would run a call, the most likely first. `gpu` is where its arrays lie."""
        return []

    @staticmethod
    def can_run(export: Export, gpu: int | None) -> bool:
        return True

    @staticmethod
    def emulator_for(export: Export) -> "type[Loader] | None":
        """A loader that emulates the device, if this machine has no real one that can run the export."""
        return None


def as_tensor(arg: Arg, array: Array) -> Any:
    """It shares the memory of a contiguous array."""
    return sys.modules["torch"].from_numpy(as_bytes(array)).view(torch_dtype(arg)).reshape(arg.shape)


def deliver(planner: Planner, slots: Mapping[str, int]) -> dict[str, int]:
    """Hands over outputs that are NumPy arrays in `slots`: into `out`, or as tensors. It gives the results' slots."""
    call, tensor = planner.call, planner.call.tensor

    def step_for(arg: Arg, slot: int) -> Step:
        def copy_out(values: list[Any], words: list[Any]) -> None:
            if out.layout.kind == "torch":
                values[out.slot].copy_(as_tensor(arg, values[slot]))
            else:
                values[out.slot][...] = values[slot]

        def make_tensor(values: list[Any], words: list[Any]) -> None:
            assert tensor is not None
            # A copy, since torch cannot resize a tensor on NumPy's memory.
            values[slot] = as_tensor(arg, values[slot]).to(values[tensor.slot].device, copy=True)

        if arg.name not in call.outs:
            return make_tensor
        out = call.outs[arg.name]
        return copy_out

    outputs = [arg for arg in call.export.args if arg.is_output]
    planner.steps += [step_for(arg, slots[arg.name]) for arg in outputs if tensor or arg.name in call.outs]
    return {**slots, **{name: given.slot for name, given in call.outs.items()}}


class CopyingLoader(Loader):
    """A loader whose every call works on new copies of the arrays."""

    def __init__(self, export: Export) -> None:
        self._export, self._lock = export, threading.Lock()
        with self._failing():
            self._open()
            self._allocate()

    def plan(self, call: Call, allocator: Allocator | None) -> Plan:
        export = call.export
        for name, given in call.arrays:
            if given.layout.kind not in ("numpy", "torch"):
                raise ValueError(f"{name} lies on {given.layout.place}, but {export.name} takes arrays on the host")
        planner = Planner(call)
        planner.guard(call.outs)
        slots = {arg.name: planner.slot() for arg in export.args}

        def run(values: list[Any], words: list[Any]) -> None:
            for arg in export.args:
                if given := call.inputs.get(arg.name):
                    content = as_array(values[given.slot])
                else:
                    preset = arg.value if arg.shape is None else arg.fill
                    content = np.asarray(0 if preset is None else preset)
                values[slots[arg.name]] = np.full(arg.shape or (), content, dtype_of(arg.dtype))
            with self._lock, self._failing():
                if export is not self._export:
                    self._export = export
                    self._allocate()
                self._run({name: values[slot] for name, slot in slots.items()})

        planner.steps.append(run)
        return planner.plan(deliver(planner, slots))

    @contextlib.contextmanager
    def _failing(self) -> Iterator[None]:
        try:
            yield
        except CandidateError as error:
            raise FarmError(f"{self._export.name} cannot run here: {error}") from None

    @abstractmethod
    def _open(self) -> None: ...

    def _allocate(self) -> None:
        """Make room for `_export`, which is the opened binary at the shape of the next call."""

    @abstractmethod
    def _run(self, values: Mapping[str, Array]) -> None:
        """Leave the results in the outputs' arrays."""

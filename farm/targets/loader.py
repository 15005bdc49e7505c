"""The base classes of loaders, which make an exported kernel a Python function."""

import contextlib
import threading
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from farm.records.errors import FarmError
from farm.records.export import Export
from farm.records.measurement import CandidateError
from farm.targets.binding import bind, host_array, returned
from farm.workers.arrays import Array, dtype_of


class Loader(ABC):
    """One exported winner as a function. The static methods serve to choose among several."""

    @abstractmethod
    def __init__(self, export: Export) -> None: ...

    @abstractmethod
    def __call__(self, *inputs: Any) -> Any: ...

    @staticmethod
    def inputs_among(export: Export, given: Sequence[Any]) -> Sequence[Any]:
        """For a loader whose caller may pass more than the inputs."""
        return given

    @staticmethod
    def device_of(inputs: Sequence[Any]) -> int:
        """The number of the device on which a call with these inputs would run."""
        return 0

    @staticmethod
    def device_names(device: int) -> list[str]:
        """The names of the devices that would run the call, the most likely first."""
        return []

    @staticmethod
    def can_run(export: Export, device: int) -> bool:
        return True

    @staticmethod
    def emulator_for(export: Export) -> "type[Loader] | None":
        """A loader that emulates the device, if this machine has no real one that can run the export."""
        return None


class CopyingLoader(Loader):
    """A loader whose every call works on new copies of the arrays."""

    def __init__(self, export: Export) -> None:
        self._export, self._lock = export, threading.Lock()
        with self._failing():
            self._open()

    def __call__(self, *inputs: Any) -> Any:
        values = bind(self._export, inputs)
        for arg in self._export.args:
            if arg.shape is not None and not arg.is_input:
                values[arg.name] = np.full(arg.shape, arg.fill or 0, dtype_of(arg.dtype))
            elif arg.shape is not None:
                values[arg.name] = np.array(host_array(arg, values[arg.name]), order="C")
        with self._lock, self._failing():
            self._run(values)
        return returned([values[arg.name] for arg in self._export.args if arg.is_output])

    @contextlib.contextmanager
    def _failing(self) -> Iterator[None]:
        try:
            yield
        except CandidateError as error:
            raise FarmError(f"{self._export.name} cannot run here: {error}") from None

    @abstractmethod
    def _open(self) -> None: ...

    @abstractmethod
    def _run(self, values: Mapping[str, Array]) -> None:
        """Leave the results in the outputs' arrays."""

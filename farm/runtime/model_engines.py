"""The two ways into a compiled model: its library, and its WebAssembly module."""

import contextlib
import ctypes
import functools
import hashlib
import os
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from farm.records.errors import FarmError
from farm.records.measurement import CandidateError
from farm.runtime.model_manifest import LIBRARY, WASM, WEIGHTS
from farm.targets import TARGETS
from farm.targets.c.loader import open_library
from farm.workers.arrays import Array, as_bytes
from farm.workers.target import ModelSupport

_POINTER, _TEXT, _INT64 = ctypes.c_void_p, ctypes.c_char_p, ctypes.c_int64


_LIBRARIES: dict[bytes, ctypes.CDLL] = {}  # by their digest. Models share their weights through their one library
SHAPED_WORDS = 18  # of a tensor with its shape: the address, the rank and the sizes


def _read(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise FarmError(f"cannot read {path}: {error.strerror}; compile the model again") from None


def model_support(target: str | None) -> ModelSupport | None:
    return TARGETS[target].model if target and target in TARGETS else None


class Native:
    """A compiled model's shared library."""

    def __init__(self, folder: Path, name: str, target: str | None) -> None:
        content = _read(folder / LIBRARY)
        if (key := hashlib.sha256(content).digest()) not in _LIBRARIES:
            _LIBRARIES[key] = open_library(content)
        self._library, self._name = _LIBRARIES[key], name
        self.gpu = int(number) if (number := (target or "").removeprefix("cuda:")).isdecimal() else 0
        wanted = support.open_as() if (support := model_support(target)) and support.open_as else target
        opening = self._function("open", _POINTER, _TEXT, _TEXT)
        self._error = self._function("error", _TEXT)
        self._model = opening(os.fsencode(folder / WEIGHTS), wanted and os.fsencode(wanted))
        if not self._model:
            raise FarmError(f"{folder}: {self._error().decode(errors='replace')}")
        self._closing = weakref.finalize(self, self._function("close", None, _POINTER), self._model)
        self._closing.atexit = False  # a driver may be gone by then
        self._call = self._function("call", ctypes.c_int, _POINTER, _INT64, _POINTER)
        self.target: str = self._function("target", _TEXT, _POINTER)(self._model).decode()
        layout = self._function("layout", ctypes.POINTER(ctypes.c_size_t))()
        self.layout: list[int] = layout[1 : 1 + layout[0]]

    def _function(self, word: str, result: Any, *arguments: Any) -> Any:
        try:
            return ctypes.CFUNCTYPE(result, *arguments)((f"{self._name}_{word}", self._library))
        except AttributeError:
            raise FarmError(f"{LIBRARY} has no {self._name}_{word}; compile the model again") from None

    def _check(self, status: int) -> None:
        if status:
            raise FarmError(self._error().decode(errors="replace"))

    def call(self, batch: int, inputs: Sequence[Array], outputs: Sequence[Array]) -> None:
        addresses = [each.ctypes.data for each in (*inputs, *outputs)]
        self._check(self._call(self._model, batch, (_POINTER * len(addresses))(*addresses)))

    @functools.cached_property
    def _shaped(self) -> tuple[Any, Any]:
        """A library from before symbolic dimensions has neither."""
        return self._function("shapes", ctypes.c_int, _POINTER), self._function(
            "call_shaped", ctypes.c_int, _POINTER, _POINTER
        )

    def fill_shapes(self, table: Array, read: Mapping[int, Array]) -> None:
        """`table` has a row of `SHAPED_WORDS` for each input and output. The shapes may follow the inputs in `read`."""
        for at, array in read.items():
            table[at, 0] = array.ctypes.data
        if self._shaped[0](table.ctypes.data):
            raise ValueError(self._error().decode(errors="replace"))

    def call_shaped(self, table: Array, _: Sequence[Array], __: Sequence[Array]) -> None:
        self._check(self._shaped[1](self._model, table.ctypes.data))

    def enqueue_shaped(self, table: Array, stream: int) -> None:
        enqueue = self._function("enqueue_shaped", ctypes.c_int, _POINTER, _POINTER, _POINTER)
        self._check(enqueue(self._model, table.ctypes.data, stream))

    def enqueue(self, batch: int, addresses: Sequence[int], stream: int) -> None:
        enqueue = self._function("enqueue", ctypes.c_int, _POINTER, _INT64, _POINTER, _POINTER)
        self._check(enqueue(self._model, batch, (_POINTER * len(addresses))(*addresses), stream))

    def wait(self) -> None:
        self._check(self._function("wait", ctypes.c_int, _POINTER)(self._model))

    def times(self, count: int) -> Array:
        if not self._model:
            raise FarmError("the model is closed")
        counted = self._function("times", ctypes.POINTER(ctypes.c_double), _POINTER)(self._model)
        return np.array(counted[:count])

    def close(self) -> None:
        self._model = None
        self._closing()


def _signed(address: int) -> int:
    return int(np.int32(np.uint32(address)))


class Wasm:
    """A compiled model's WebAssembly module."""

    target = "wasm"

    def __init__(self, folder: Path, name: str, _: str | None) -> None:
        from farm.targets.wasm.instance import Instance

        self._name, weights = name, np.frombuffer(_read(folder / WEIGHTS), np.uint8)
        try:
            self._instance = Instance(_read(folder / WASM))
            self._model = self._instance.call(f"{name}_open_memory", self._place(weights), weights.size, 0)
            table = self._instance.call(f"{name}_layout")
        except (CandidateError, KeyError) as error:
            raise FarmError(f"{folder / WASM}: {error}") from None
        if not self._model:
            raise FarmError(f"{folder}: {self._error()}")
        count = int(self._instance.view(table, 4).view(np.uint32)[0])
        self.layout: list[int] = self._instance.view(table + 4, 4 * count).view(np.uint32).tolist()

    def _error(self) -> str:
        return bytes(self._instance.view(self._instance.call(f"{self._name}_error"), 1024)).partition(b"\0")[0].decode()

    def _place(self, values: Array) -> int:
        address = self._instance.allocate(values.nbytes)
        self._instance.view(address, values.nbytes)[:] = as_bytes(values)
        return address

    @contextlib.contextmanager
    def _holding(self) -> Iterator[Callable[[Array], int]]:
        """Gives what copies an array into the module's memory for the while."""
        held = []

        def place(values: Array) -> int:
            held.append(self._place(values))
            return held[-1]

        try:
            yield place
        except CandidateError as error:
            raise FarmError(f"the model failed: {error}") from None
        finally:
            for address in held:
                self._instance.call("free", _signed(address))

    def _finish(self, status: int, outputs: Sequence[Array], addresses: Sequence[int]) -> None:
        if status:
            raise FarmError(self._error())
        for values, address in zip(outputs, addresses[len(addresses) - len(outputs) :], strict=True):
            as_bytes(values)[:] = self._instance.view(address, values.nbytes)

    def call(self, batch: int, inputs: Sequence[Array], outputs: Sequence[Array]) -> None:
        with self._holding() as place:
            addresses = list(map(place, (*inputs, *outputs)))
            listed = _signed(place(np.array(addresses, np.uint32)))
            self._finish(self._instance.call(f"{self._name}_call", self._model, batch, listed), outputs, addresses)

    def fill_shapes(self, table: Array, read: Mapping[int, Array]) -> None:
        with self._holding() as place:
            for at, array in read.items():
                table[at, 0] = place(array)
            if self._instance.call(f"{self._name}_shapes", _signed(address := place(table))):
                raise ValueError(self._error())
            self._finish(0, [table], [address])

    def call_shaped(self, table: Array, inputs: Sequence[Array], outputs: Sequence[Array]) -> None:
        with self._holding() as place:
            table[:, 0] = addresses = list(map(place, (*inputs, *outputs)))
            status = self._instance.call(f"{self._name}_call_shaped", self._model, _signed(place(table)))
            self._finish(status, outputs, addresses)

    def close(self) -> None:
        self._model = 0

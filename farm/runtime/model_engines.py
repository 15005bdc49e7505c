"""The two ways into a compiled model: its library, and its WebAssembly module."""

import ctypes
import os
import weakref
from collections.abc import Sequence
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
        self._library, self._name = open_library(_read(folder / LIBRARY)), name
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

    def enqueue(self, batch: int, addresses: Sequence[int], stream: int) -> None:
        enqueue = self._function("enqueue", ctypes.c_int, _POINTER, _INT64, _POINTER, _POINTER)
        self._check(enqueue(self._model, batch, (_POINTER * len(addresses))(*addresses), stream))

    def wait(self) -> None:
        self._check(self._function("wait", ctypes.c_int, _POINTER)(self._model))

    def times(self, steps: int) -> Array:
        if not self._model:
            raise FarmError("the model is closed")
        counted = self._function("times", ctypes.POINTER(ctypes.c_double), _POINTER)(self._model)
        return np.array(counted[: 2 * steps]).reshape(steps, 2)

    def close(self) -> None:
        self._model = None
        self._closing()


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

    def call(self, batch: int, inputs: Sequence[Array], outputs: Sequence[Array]) -> None:
        instance, held = self._instance, []
        try:
            for values in (*inputs, *outputs):
                held.append(self._place(values))
            held.append(self._place(np.array(held, np.uint32)))
            if instance.call(f"{self._name}_call", self._model, batch, int(np.int32(np.uint32(held[-1])))):
                raise FarmError(self._error())
            for values, address in zip(outputs, held[len(inputs) :], strict=False):
                as_bytes(values)[:] = instance.view(address, values.nbytes)
        except CandidateError as error:
            raise FarmError(f"the model failed: {error}") from None
        finally:
            for address in held:
                instance.call("free", int(np.int32(np.uint32(address))))

    def close(self) -> None:
        self._model = 0

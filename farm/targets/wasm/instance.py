"""A kernel's module, instantiated on wasmtime."""

import atexit
import ctypes
import functools
import weakref
from typing import Any

import numpy as np

from farm.records.extras import import_extra
from farm.records.measurement import CandidateError
from farm.workers.arrays import Array, Bytes


def api() -> Any:
    return import_extra("wasmtime", "wasm", "running WebAssembly")


@functools.cache
def engine() -> Any:
    config = api().Config()
    config.parallel_compilation = False  # its threads would be about while kernels are timed
    made = api().Engine(config)
    atexit.register(made.close)  # any later, wasmtime's own finalizer fails noisily
    return made


def passed(value: Array) -> tuple[str, int | float]:
    """A scalar's type and value as clang passes it. A float of 16 bits goes as its bits."""
    if value.dtype.kind == "c":
        raise CandidateError("launch_error", "a wasm function takes no complex scalar; pass an array of one")
    if value.dtype in (np.float32, np.float64):
        return f"f{8 * value.itemsize}", float(value)
    whole = value if value.dtype.kind in "iub" else value.view(np.uint16)
    return ("i64", int(whole.astype(np.int64))) if value.itemsize == 8 else ("i32", int(whole.astype(np.int32)))


class Instance:
    """A WebAssembly module with its memory."""

    def __init__(self, binary: bytes) -> None:
        wasmtime = api()
        self.store = wasmtime.Store(engine())
        weakref.finalize(self, self.store.close)
        try:
            self.exports = wasmtime.Instance(self.store, wasmtime.Module(engine(), binary), []).exports(self.store)
        except (wasmtime.WasmtimeError, wasmtime.Trap) as error:
            raise CandidateError("launch_error", f"the module does not load: {error}") from None

    def allocate(self, nbytes: int) -> int:
        address = self.call("malloc", passed(np.array(nbytes, np.uint32))[1]) if nbytes < 2**32 else 0
        if not address:
            raise CandidateError("launch_error", f"no room for {nbytes} bytes; a wasm module has 4 GiB in all")
        return int(address) % 2**32

    def view(self, address: int, nbytes: int) -> Bytes:
        """Valid until the next call."""
        start = ctypes.addressof(self.exports["memory"].data_ptr(self.store).contents)
        return np.frombuffer(memoryview((ctypes.c_char * nbytes).from_address(start + address)), np.uint8)

    def call(self, function: Any, *arguments: int | float) -> Any:
        """Of an export, by its name, or of any function in the store."""
        try:
            return (self.exports[function] if isinstance(function, str) else function)(self.store, *arguments)
        except api().Trap as trap:
            raise CandidateError("crash", str(trap).strip().splitlines()[-1].strip()) from None

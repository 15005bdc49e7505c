"""Plans the calls of a CUDA kernel, on host arrays or in place on device arrays."""

import contextlib
import functools
import struct
import sys
import threading
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from farm.records.export import Export
from farm.records.kernel import DTYPE_BYTES, Arg, Argument, Launch, Struct, TensorMap, is_inexact
from farm.targets.binding import Call, Given
from farm.targets.cuda import tensor_maps
from farm.targets.cuda.device_array import DeviceArray, torch_stream
from farm.targets.cuda.libcuda import ParameterBlock, driver
from farm.targets.loader import Allocator, deliver
from farm.targets.plan import Plan, Planner, Step, picker, torch_dtype
from farm.workers.arrays import as_array, dtype_of

_KEPT_TENSOR_MAPS = 64  # for each argument. An allocator hands out the same few addresses again and again


def _scalar_bytes(arg: Arg, number: Any) -> bytes:
    return np.array(0 if arg.is_null else number, dtype_of(arg.dtype)).tobytes()


class Modules:
    """A kernel's modules on the GPU that is current."""

    def __init__(self, export: Export) -> None:
        names = dict.fromkeys(launch.module for launch in export.launches)
        self.handles = {name: driver().load_module(export.files[name]) for name in names}
        self.symbols_lock = threading.Lock()
        self._functions: dict[tuple[str, str], tuple[Any, int]] = {}  # each with the shared bytes that it may have

    def function(self, launch: Launch, shared_bytes: int) -> Any:
        """Its allowance only grows, since the plans for other shapes still count on theirs."""
        key = launch.module, launch.function
        function, allowed = self._functions.get(key) or (driver().function(self.handles[key[0]], key[1]), 0)
        if shared_bytes > allowed:
            driver().allow_shared_bytes(function, shared_bytes)
        self._functions[key] = function, max(allowed, shared_bytes)
        return function


class CudaPlanner(Planner):
    """With device arrays a plan only puts work on their stream, so a CUDA graph can capture it."""

    def __init__(self, call: Call, allocator: Allocator | None) -> None:
        super().__init__(call)
        self._driver, self._allocator = driver(), allocator
        self._resident = [given for _, given in call.arrays if given.layout.gpu is not None]
        self._tensor = next((given for given in self._resident if given.layout.kind == "torch"), None)
        self.gpu: int = self._resident[0].layout.gpu or 0 if self._resident else 0
        self._require_one_place()
        if allocator is None and any(given.layout.kind == "cupy" for given in self._resident):
            self._allocator = sys.modules["cupy"].empty
        self._stream, self._temporaries = self.slot(0), self.slot()
        self._only_enqueues = True  # whether no step allocates from the driver or waits
        self._slots: dict[str, int] = {}
        self._codes: dict[str, str] = {}  # how `struct` packs each one's word

    def launching(self, modules: Modules) -> Plan:
        """The GPU must be current."""
        args, call = self.export.args, self.call
        in_place = {arg.name: given for arg in args if arg.is_output and (given := self._on_gpu(arg))}
        self._require_aligned()
        self.guard(in_place | dict(call.outs))
        checks, self.steps = self.steps, []
        self._find_stream()
        scratch = [Arg(name, "uint8", "scratch", (size,)) for name, size in self.export.scratch.items()]
        for arg in (*args, *scratch):
            if not (arg.symbol and arg.shape is not None):
                self._slots[arg.name] = self._scalar(arg) if arg.shape is None else self._buffer(arg)
            self._codes[arg.name] = f"{arg.nbytes}s" if arg.shape is None else "Q"
        uploads = [self._symbol(arg, module) for arg in args if arg.symbol for module in modules.handles.values()]
        launches = [self._launch(launch, modules) for launch in self.export.launches]
        self.steps += [_locked(modules.symbols_lock, [*uploads, *launches])] if uploads else launches
        if not self._resident:
            self.steps += [self._download(arg) for arg in args if arg.is_output]
        self.steps = [*checks, self._on_the_gpu(self.steps)]
        return self.plan(self._slots if self._resident else deliver(self, self._slots))

    def _on_gpu(self, arg: Arg) -> Given | None:
        """The caller's device array that the kernel is passed for it."""
        given = self.call.outs.get(arg.name) or self.call.inputs.get(arg.name)
        return given if given and given.layout.gpu is not None else None

    def _require_one_place(self) -> None:
        symbols = {arg.name for arg in self.export.args if arg.symbol}
        for name, given in self.call.arrays if self._resident else ():
            layout, is_out = given.layout, given in self.call.outs.values()
            is_uploaded = layout.gpu is None and not is_out and (layout.kind == "numpy" or name in symbols)
            if layout.gpu != self.gpu and not is_uploaded:
                raise ValueError(f"{name} lies on {layout.place}, but another array of the call on GPU {self.gpu}")
            if layout.gpu is not None and not layout.is_dense:
                raise ValueError(f"{name} must be contiguous")
        for arg in self.export.args:
            if arg.is_output and (there := self._on_gpu(arg)) and not there.layout.is_writable:
                raise ValueError(f"{arg.name} must be writable")

    def _require_aligned(self) -> None:
        alignment = self.export.assumes["aligned"]
        passed = [(arg.name, given.slot) for arg in self.export.args if arg.is_buffer and (given := self._on_gpu(arg))]

        def check(values: list[Any], words: list[Any]) -> None:
            for name, slot in passed:
                if words[slot] % alignment:
                    raise ValueError(f"{name} must start at a multiple of {alignment} bytes; pass a copy of this view")

        self.steps.append(check)

    def _find_stream(self) -> None:
        """It is torch's current one, or else the first that an array names. The others are waited for."""
        named = dict.fromkeys(given.layout.stream for given in self._resident if given.layout.stream is not None)
        slot, gpu, cuda = self._stream, self.gpu, self._driver

        def wait(values: list[Any], words: list[Any]) -> None:
            for other in named.keys() - {words[slot]}:
                cuda.synchronize(other)

        if self._tensor:
            current = torch_stream()
            self.steps.append(lambda values, words: words.__setitem__(slot, current(gpu)))
        else:
            self._stream = slot = self.slot(next(iter(named), 0))
        if len(named) > (0 if self._tensor else 1):
            self._only_enqueues = False
            self.steps.append(wait)

    def _scalar(self, arg: Arg) -> int:
        if arg.name not in self.call.inputs or not is_inexact(arg.dtype):
            return self.slot(_scalar_bytes(arg, arg.value))
        slot, array, dtype = self.call.inputs[arg.name].slot, np.array, dtype_of(arg.dtype)
        self.steps.append(lambda values, words: words.__setitem__(slot, array(words[slot], dtype).tobytes()))
        return slot

    def _buffer(self, arg: Arg) -> int:
        there, given, cuda, stream = self._on_gpu(arg), self.call.inputs.get(arg.name), self._driver, self._stream
        slot = there.slot if there else self.slot()
        if not there:
            self.steps.append(self._allocation(arg, slot))
        if given and given is not there:
            self.steps.append(self._copy(arg, given, lambda words: words[slot]))
        elif not given and arg.fill is not None:
            element = _scalar_bytes(arg, arg.fill)
            count = arg.nbytes // len(element)
            self.steps.append(lambda values, words: cuda.fill(words[slot], element, count, words[stream]))
        return slot

    def _copy(self, arg: Arg, given: Given, destination: Callable[[list[Any]], int]) -> Step:
        cuda, stream, source, nbytes = self._driver, self._stream, given.slot, arg.nbytes

        def upload(values: list[Any], words: list[Any]) -> None:
            cuda.upload_on(destination(words), np.ascontiguousarray(as_array(values[source])), words[stream])

        def copy(values: list[Any], words: list[Any]) -> None:
            if destination(words) != words[source]:
                cuda.copy(destination(words), words[source], nbytes, words[stream])

        self._only_enqueues &= given.layout.gpu is not None
        return upload if given.layout.gpu is None else copy

    def _allocation(self, arg: Arg, slot: int) -> Step:
        cuda, gpu, stream, temporaries = self._driver, self.gpu, self._stream, self._temporaries
        allocator, shape, is_returned = self._allocator, arg.shape or (), bool(self._resident) and arg.is_output
        if self._tensor:
            like, dtype = self._tensor.slot, torch_dtype(arg)

            def from_torch(values: list[Any], words: list[Any]) -> None:
                values[slot] = tensor = values[like].new_empty(size=shape, dtype=dtype)
                words[slot] = tensor.data_ptr()

            return from_torch

        def from_the_driver(values: list[Any], words: list[Any]) -> None:
            if is_returned:
                values[slot] = array = DeviceArray(arg, gpu, words[stream])
                words[slot] = array.address
            else:
                words[slot] = values[temporaries].enter_context(cuda.borrowed(arg.nbytes, words[stream]))

        def from_the_caller(values: list[Any], words: list[Any]) -> None:
            # A graph outlives this call, and so must its memory. Only torch's allocator sees to that by itself.
            if allocator is None or (not is_returned and cuda.capturing(words[stream])):
                return from_the_driver(values, words)
            values[slot] = array = allocator(shape, dtype_of(arg.dtype))
            words[slot] = _allocated_address(arg, array, gpu, self.export.assumes["aligned"])
            return None

        self._only_enqueues = False
        return from_the_caller

    def _symbol(self, arg: Arg, module: Any) -> Step:
        cuda, stream = self._driver, self._stream
        variable, _ = cuda.variable(module, self.export.symbols[arg.name])
        if arg.shape is not None:
            return self._copy(arg, self.call.inputs[arg.name], lambda words: variable)
        slot, self._only_enqueues = self._slots[arg.name], False
        return lambda values, words: cuda.upload_on(variable, np.frombuffer(words[slot], np.uint8), words[stream])

    def _field(self, member: Argument) -> tuple[str, list[int]]:
        """Its format for `struct`, and the slots that fill it."""
        if isinstance(member, TensorMap):
            return f"{tensor_maps.BYTES}s", [self._tensor_map(member)]
        if not isinstance(member, Struct):
            assert isinstance(member, str)
            return self._codes[member], [self._slots[member]]
        code, slots = "", list[int]()
        within: dict[int, Argument] = dict(member.fields) | dict(member.maps)
        for offset in sorted(within):
            its_code, its_slots = self._field(within[offset])
            code, slots = f"{code}{offset - struct.calcsize('=' + code)}x{its_code}", slots + its_slots
        return f"{code}{member.size - struct.calcsize('=' + code)}x", slots

    def _tensor_map(self, tensor_map: TensorMap) -> int:
        slot, array = self.slot(), self._slots[tensor_map.name]
        encode = functools.lru_cache(_KEPT_TENSOR_MAPS)(lambda at: tensor_maps.encoded(tensor_map, at).tobytes())
        self.steps.append(lambda values, words: words.__setitem__(slot, encode(words[array])))
        return slot

    def _launch(self, launch: Launch, modules: Modules) -> Step:
        assert launch.geometry is not None
        function, fields = modules.function(launch, launch.geometry.shared_bytes), [*map(self._field, launch.arguments)]
        block = ParameterBlock(function, launch.geometry, [code for code, _ in fields])
        pick, stream = picker([slot for _, slots in fields for slot in slots]), self._stream

        def run(values: list[Any], words: list[Any]) -> None:
            block.pack(*pick(words))
            block.launch(words[stream])

        return run

    def _download(self, arg: Arg) -> Step:
        cuda, source, dtype = self._driver, self._slots[arg.name], dtype_of(arg.dtype)
        self._slots[arg.name] = slot = self.slot()

        def download(values: list[Any], words: list[Any]) -> None:
            values[slot] = np.empty(arg.shape or (), dtype)
            cuda.download(values[slot], words[source])

        return download

    def _on_the_gpu(self, steps: Sequence[Step]) -> Step:
        cuda, gpu, temporaries = self._driver, self.gpu, self._temporaries
        push, pop = cuda.switches(gpu)

        def briefly(values: list[Any], words: list[Any]) -> None:
            push()
            try:
                for step in steps:
                    step(values, words)
            finally:
                pop()

        def visit(values: list[Any], words: list[Any]) -> None:
            with cuda.visiting(gpu), contextlib.ExitStack() as values[temporaries]:
                for step in steps:
                    step(values, words)

        return briefly if self._only_enqueues else visit


def _allocated_address(arg: Arg, array: Any, gpu: int, alignment: int) -> int:
    if interface := getattr(array, "__cuda_array_interface__", None):
        address, itemsize = interface["data"][0], np.dtype(interface["typestr"]).itemsize
        fits = (tuple(interface["shape"]), itemsize) == (arg.shape, DTYPE_BYTES[arg.dtype])
        if fits and not interface.get("strides") and not address % alignment and driver().device_of(address) == gpu:
            return int(address)
    raise ValueError(
        f"for {arg.name}, the allocator must give a contiguous array of {arg.dtype} in the shape {arg.shape}, "
        f"on GPU {gpu} and aligned to {alignment} bytes"
    )


def _locked(lock: threading.Lock, steps: Sequence[Step]) -> Step:
    """A module has one of each symbol, so no other thread's values may come between a call's and its launches."""

    def run(values: list[Any], words: list[Any]) -> None:
        with lock:
            for step in steps:
                step(values, words)

    return run

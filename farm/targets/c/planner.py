"""Plans the calls of a C kernel, on the caller's own arrays where it may."""

import ctypes
import struct
import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from farm.records.kernel import DTYPE_BYTES, Arg, is_inexact
from farm.targets.binding import Call, Given
from farm.targets.c import TARGET
from farm.targets.layouts import host_address
from farm.targets.plan import Plan, Planner, Step, picker, torch_dtype
from farm.workers.arrays import Array, as_array, dtype_of

_ALIGNMENT = TARGET.alignment  # of the arrays that a call makes: the kernel was timed on such
_PAGE = 4096  # the smallest
_BYTE = np.dtype(np.uint8)


class _Pair32(ctypes.Structure):
    _fields_ = (("real", ctypes.c_float), ("imag", ctypes.c_float))


class _Pair64(ctypes.Structure):
    _fields_ = (("real", ctypes.c_double), ("imag", ctypes.c_double))


def by_value(arg: Arg, number: Any) -> Any:
    """A scalar as a ctypes value that the ABI puts where the kernel looks for it."""
    value = np.array(0 if arg.is_null else number, dtype_of(arg.dtype))
    match arg.dtype:
        case "float16":  # in the low bits of a vector register, as a float is
            return ctypes.c_float.from_buffer_copy(value.tobytes() + bytes(2))
        case "bfloat16":
            return ctypes.c_uint16(*struct.unpack("H", value.tobytes()))
        case "float8_e4m3fn" | "float8_e5m2":
            return ctypes.c_uint8(*value.tobytes())
        case "complex64":
            return _Pair32.from_buffer_copy(value.tobytes())
        case "complex128":
            return _Pair64.from_buffer_copy(value.tobytes())
    return np.ctypeslib.as_ctypes_type(value.dtype)(value.item())


def _new_array(arg: Arg, slot: int) -> Step:
    empty, ndarray, room, shape, dtype = np.empty, np.ndarray, arg.nbytes + _ALIGNMENT, arg.shape, dtype_of(arg.dtype)

    def new(values: list[Any], words: list[Any]) -> None:
        address = host_address(memory := empty(room, _BYTE))
        start = -address % _ALIGNMENT
        values[slot], words[slot] = ndarray(shape or (), dtype, memory, start), address + start

    return new


def _new_tensor(arg: Arg, slot: int) -> Step:
    """torch aligns its memory as the farm does."""
    # torch parses this form of the call faster than `torch.empty(shape, dtype=...)`.
    new_empty, shape = sys.modules["torch"].empty(0, dtype=torch_dtype(arg), device="cpu").new_empty, arg.shape

    def new(values: list[Any], words: list[Any]) -> None:
        values[slot] = tensor = new_empty(size=shape)
        words[slot] = tensor.data_ptr()

    return new


def _as_arrays(is_tensor: bool) -> Callable[[Any], Array]:
    return as_array if is_tensor else np.asarray


class CpuPlanner(Planner):
    """Arrays that the kernel cannot use where they lie go through aligned copies."""

    def __init__(self, call: Call) -> None:
        super().__init__(call)
        for name, given in call.arrays:
            if given.layout.gpu is not None:
                raise ValueError(f"{name} lies on {given.layout.place}, but {self.export.name} runs on the CPU")
        self._read: list[tuple[int, Step]] = []  # the inputs that may be used in place, each with what sees to that
        self._afterwards: list[Step] = []

    def calling(self, entry: Callable[..., None]) -> Plan:
        self.guard(self.call.outs)
        slots = {arg.name: self._scalar(arg) if arg.shape is None else self._array(arg) for arg in self.export.args}
        pick, read = picker(list(slots.values())), self._read

        def run(values: list[Any], words: list[Any]) -> None:
            for slot, make_usable in read:
                if words[slot] % _ALIGNMENT:
                    make_usable(values, words)
            entry(*pick(words))

        self.steps += [run, *self._afterwards]
        return self.plan(slots | {name: given.slot for name, given in self.call.outs.items()})

    def _scalar(self, arg: Arg) -> int:
        if arg.name not in self.call.inputs or not is_inexact(arg.dtype):
            return self.slot(by_value(arg, arg.value))
        slot = self.call.inputs[arg.name].slot
        if arg.dtype not in ("float32", "float64"):  # which ctypes converts
            self.steps.append(lambda values, words: words.__setitem__(slot, by_value(arg, words[slot])))
        return slot

    def _array(self, arg: Arg) -> int:
        given, out = self.call.inputs.get(arg.name), self.call.outs.get(arg.name)
        if given and not arg.is_output:
            copy = self._copier(arg, given)
            if given.layout.is_dense:
                self._read.append((given.slot, copy))
            else:
                self.steps.append(copy)
            return given.slot
        slot, is_tensor = self.slot(), arg.is_output and (out.layout.kind == "torch" if out else bool(self.call.tensor))
        new = (_new_tensor if is_tensor else _new_array)(arg, slot)
        self.steps.append(self._borrower(arg, slot, out.slot, new) if out else new)
        view, fill = _as_arrays(is_tensor), arg.fill
        if given:
            source, source_view = given.slot, _as_arrays(given.layout.kind == "torch")
            self.steps.append(lambda values, words: np.copyto(view(values[slot]), source_view(values[source])))
        elif fill is not None:
            element = np.array(fill, dtype_of(arg.dtype))
            self.steps.append(lambda values, words: view(values[slot]).fill(element))
        return slot

    def _usable(self, arg: Arg) -> Callable[[int], bool]:
        """Whether the kernel can use an address. It may read on to a multiple of the alignment, within the page."""
        assumes, last = self.export.assumes, arg.nbytes - 1
        least = assumes["aligned"] if assumes.get("needs_alignment", True) else DTYPE_BYTES[arg.dtype]
        room = _PAGE - -arg.nbytes % assumes["aligned"]
        return lambda address: not address % least and (address + last) % _PAGE < room

    def _copier(self, arg: Arg, given: Given) -> Step:
        slot, is_tensor, is_dense = given.slot, given.layout.kind == "torch", given.layout.is_dense
        new, is_usable = _new_array(arg, slot), self._usable(arg)

        def copy(values: list[Any], words: list[Any]) -> None:
            if not (is_dense and is_usable(words[slot])):
                original = as_array(values[slot]) if is_tensor else values[slot]
                new(values, words)
                values[slot][...] = original

        return copy

    def _borrower(self, arg: Arg, slot: int, out: int, new: Step) -> Step:
        """The kernel writes to `out` itself if it can, and otherwise to a new array that is then copied."""
        is_usable, nbytes = self._usable(arg), arg.nbytes

        def borrow(values: list[Any], words: list[Any]) -> None:
            if is_usable(words[out]):
                values[slot], words[slot] = values[out], words[out]
            else:
                new(values, words)

        def give_back(values: list[Any], words: list[Any]) -> None:
            if words[slot] != words[out]:
                ctypes.memmove(words[out], words[slot], nbytes)

        self._afterwards.append(give_back)
        return borrow


def argument_types(args: Sequence[Arg]) -> list[Any]:
    return [type(by_value(arg, 0)) if arg.shape is None else ctypes.c_void_p for arg in args]

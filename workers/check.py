"""A checked call: inputs restored, outputs poisoned, guard zones laid, and all of it compared afterwards."""

import hashlib
from collections.abc import Mapping
from typing import Any

import numpy as np

from records.kernel import DTYPE_BYTES, Arg, Workload
from records.measurement import CandidateError
from workers.arrays import Array, Bytes, as_bytes
from workers.compare import Expectation, element_name, same_bytes
from workers.runners import GUARD_BYTES, Runner

# The bits of infinity. Adding a small number to them makes a signalling NaN.
_INFINITY: Mapping[str, np.unsignedinteger[Any]] = {
    "float16": np.uint16(0x7C00),
    "bfloat16": np.uint16(0x7F80),
    "float32": np.uint32(0x7F80_0000),
    "complex64": np.uint32(0x7F80_0000),
    "float64": np.uint64(0x7FF0 << 48),
    "complex128": np.uint64(0x7FF0 << 48),
}
_POISON_BLOCK = 1 << 20


def _guard(arg: Arg, index: int) -> Bytes:
    """A buffer's guard zone. No two are alike, or a copy that overruns both buffers would pass.

    Around floats it is signalling NaNs: a stray read spoils the output, and even `+= 0` changes the zone.
    """
    if arg.dtype not in _INFINITY:
        return np.frombuffer(hashlib.shake_128(bytes([index % 256])).digest(GUARD_BYTES), np.uint8)
    bits = _INFINITY[arg.dtype]
    return as_bytes(np.full(GUARD_BYTES // bits.itemsize, int(bits) + 1 + index % 63, bits.dtype))


def poison(arg: Arg, second: bool) -> Bytes:
    """One element of an unwritten output. There are two, since a right answer may happen to equal one."""
    byte = (0x7B if second else 0xFF) if arg.dtype in _INFINITY else (0x5A if second else 0xA5)
    return np.full(DTYPE_BYTES[arg.dtype], byte, np.uint8)  # NaN or a huge number, in every float format


class Checker:
    def __init__(self, runner: Runner, workload: Workload, data: Mapping[str, Bytes]) -> None:
        self._runner, self._data = runner, data
        self._buffers = [arg for arg in workload.args if arg.is_buffer]
        self._guards = {arg.name: _guard(arg, index) for index, arg in enumerate(self._buffers)}
        self._intact = False  # whether the guard zones and inputs are known to be as they should
        self._second = False

    def prepare(self, second: bool) -> None:
        """Set the buffers up for a call, with the first or the second poison."""
        self._second = second
        for arg in self._buffers:
            if not self._intact:
                self._runner.write(arg.name, 0, self._guards[arg.name])
                self._runner.write(arg.name, GUARD_BYTES + arg.nbytes, self._guards[arg.name])
            if not arg.has_data:
                block = np.full(min(arg.nbytes, _POISON_BLOCK), poison(arg, second)[0], np.uint8)
                for at in range(0, arg.nbytes, block.size):
                    self._runner.write(arg.name, GUARD_BYTES + at, block[: arg.nbytes - at])
            elif arg.is_output or not self._intact:
                self._runner.write(arg.name, GUARD_BYTES, self._data[arg.name])
        self._intact = False

    def prepare_decoy(self) -> None:
        """Set up a call whose result does not count: random floats are moved along by one place."""
        self.prepare(second=False)
        for arg in self._buffers:
            if arg.has_data and arg.dtype in _INFINITY and arg.file is None:
                self._runner.write(arg.name, GUARD_BYTES, np.roll(self._data[arg.name], DTYPE_BYTES[arg.dtype]))

    def forget(self) -> None:
        """Have the next `prepare` trust nothing that is in the buffers."""
        self._intact = False

    def inspect(self, expectations: Mapping[str, Expectation], unchecked: Mapping[str, Array]) -> dict[str, Bytes]:
        """Raise `CandidateError` if the calls since `prepare` did wrong. Otherwise return the outputs."""
        self._intact = False
        contents = {arg.name: self._content(arg) for arg in self._buffers}
        for arg in self._buffers:
            content = contents[arg.name]
            if not arg.is_output and not same_bytes(content, self._data[arg.name]):
                first = int(np.argmax(content != self._data[arg.name])) // DTYPE_BYTES[arg.dtype]
                raise CandidateError(
                    "wrong_result", f'altered the input {element_name(arg, first)}, whose role is "in"'
                )
        self._intact = True
        outputs = [arg for arg in self._buffers if arg.is_output]
        for arg in outputs:
            if arg.name in expectations:
                unwritten = None if arg.has_data else poison(arg, self._second)
                content = expectations[arg.name].completed(contents[arg.name], unchecked.get(arg.name))
                if objection := expectations[arg.name].objection(content, unwritten):
                    raise CandidateError("wrong_result", objection)
        return {arg.name: contents[arg.name] for arg in outputs}

    def _content(self, arg: Arg) -> Bytes:
        memory, guard = self._runner.read(arg.name), self._guards[arg.name]
        for zone, where in (
            (memory[:GUARD_BYTES], "before the start"),
            (memory[-GUARD_BYTES:], "past the end"),
        ):
            if not same_bytes(zone, guard):
                raise CandidateError("wrong_result", f"wrote out of bounds, {where} of the buffer {arg.name}")
        return memory[GUARD_BYTES:-GUARD_BYTES]

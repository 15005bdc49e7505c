"""A checked call: inputs restored, outputs poisoned, guard zones laid, and all of it compared afterwards."""

import functools
import hashlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from farm.records.data_sets import Guard
from farm.records.kernel import DTYPE_BYTES, LARGEST, Arg, Workload, is_inexact
from farm.records.measurement import UNTOUCHED, CandidateError
from farm.workers.arrays import Array, Bytes, as_bytes, dtype_of, filled
from farm.workers.buffers import GUARD_BYTES, Buffers, Master, Region, input_masters
from farm.workers.compare import Expectation, element_name

# The bits of infinity. Adding a small number to them makes a signalling NaN.
_INFINITY: Mapping[str, np.unsignedinteger[Any]] = {
    "float16": np.uint16(0x7C00),
    "bfloat16": np.uint16(0x7F80),
    "float32": np.uint32(0x7F80_0000),
    "complex64": np.uint32(0x7F80_0000),
    "float64": np.uint64(0x7FF0 << 48),
    "complex128": np.uint64(0x7FF0 << 48),
}


@functools.cache
def _guard(dtype: str, index: int) -> Master:
    """A buffer's guard zone. No two are alike, or a copy that overruns both buffers would pass.

    Around floats it is signalling NaNs: a stray read spoils the output, and even `+= 0` changes the zone.
    """
    if (bits := _INFINITY.get(dtype)) is None:
        content = np.frombuffer(hashlib.shake_128(bytes([index % 256])).digest(GUARD_BYTES), np.uint8)
        content = content | np.uint8(0x7F * is_inexact(dtype))  # an 8-bit float's NaNs, of random signs
    else:
        content = as_bytes(np.full(GUARD_BYTES // bits.itemsize, int(bits) + 1 + index % 63, bits.dtype))
    return Master(("guard", dtype, index), content)


@functools.cache
def _finite_guard(dtype: str, guard: Guard) -> Master:
    """One that a stray read cannot ignore, as a maximum does a NaN."""
    if is_inexact(dtype):
        most: float = min(LARGEST.get(dtype, 1e30), 1e30)
        least = -most
    else:
        least, most = (0, 1) if dtype == "bool" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    value = {"high": most, "low": least, "zero": 0}[guard]
    return Master(("guard", dtype, guard), as_bytes(np.full(GUARD_BYTES // DTYPE_BYTES[dtype], value, dtype_of(dtype))))


def poison(arg: Arg, second: bool) -> Bytes:
    """One element of an unwritten output. There are two, since a right answer may happen to equal one."""
    byte = (0x7B if second else 0xFF) if is_inexact(arg.dtype) else (0x5A if second else 0xA5)
    return np.full(DTYPE_BYTES[arg.dtype], byte, np.uint8)  # NaN or a huge number, in every float format


class MismatchError(CandidateError):
    """An output is not within the tolerance, but might be within a wider one."""


class Checker:
    """Prepares the buffers before a checked call, and compares them afterwards."""

    def __init__(self, buffers: Buffers, workload: Workload, data: Mapping[str, Bytes], guard: Guard = "usual") -> None:
        self._buffers, self._guard, masters = buffers, guard, input_masters(workload, data)
        self._args = [arg for arg in workload.args if arg.is_buffer]
        self._outputs = [arg for arg in self._args if arg.is_output]
        self._contents = [Region(arg, GUARD_BYTES, masters[arg.name]) for arg in self._args if arg.has_data]
        self._workspaces: Sequence[Arg] | None = None
        self._fixed: list[Region] = []  # what no call may change
        self._intact = False  # whether those are known to be as they should
        self._second = False

    def _lay_out(self, workspaces: Sequence[Arg]) -> None:
        """A scratch array's guard zone lies where this build's own part of the allocation ends."""
        own = {arg.name: arg for arg in workspaces}
        self._workspaces, self._intact, self._fixed = workspaces, False, []
        for index, arg in enumerate(own.get(arg.name, arg) for arg in self._args):
            is_finite = arg.has_data and self._guard != "usual"
            master = _finite_guard(arg.dtype, self._guard) if is_finite else _guard(arg.dtype, index)
            self._fixed += [Region(arg, offset, master) for offset in (0, GUARD_BYTES + arg.nbytes)]
        self._fixed += [region for region in self._contents if not region.arg.is_output]

    def prepare(self, second: bool, workspaces: Sequence[Arg] = ()) -> None:
        """Set the buffers up for a call of a build with these scratch arrays, with the first or the second poison."""
        if workspaces != self._workspaces:
            self._lay_out(workspaces)
        self._second = second
        for region in [] if self._intact else self._fixed:
            self._buffers.restore(region)
        for region in self._contents:
            if region.arg.is_output:
                self._buffers.restore(region)
        for arg in (*self._outputs, *workspaces):
            if arg.role == "scratch" and arg.fill is not None:
                self._buffers.restore(Region(arg, GUARD_BYTES, Master(arg, filled(arg))))
            elif not arg.has_data:
                self._buffers.fill(arg, int(poison(arg, second)[0]))
        self._intact = False

    def forget(self) -> None:
        """Have the next `prepare` trust nothing that is on the device."""
        self._intact = False
        self._buffers.distrust()

    def inspect(self, expectations: Mapping[str, Expectation], unchecked: Mapping[str, Array]) -> None:
        """Raise `CandidateError` if the calls since `prepare` did wrong."""
        self._intact = False
        for (arg, offset, _), at in zip(self._fixed, self._buffers.differences(self._fixed), strict=True):
            if at is not None and offset == GUARD_BYTES:
                altered = element_name(arg, at // DTYPE_BYTES[arg.dtype])
                raise CandidateError("wrong_result", f'altered the input {altered}, whose role is "in"')
            if at is not None:
                where = "past the end" if offset else "before the start"
                raise CandidateError("wrong_result", f"wrote out of bounds, {where} of the buffer {arg.name}")
        self._intact = True
        for arg in self._outputs:
            expectation = expectations.get(arg.name)
            if expectation and (mismatch := self._buffers.mismatch(arg, expectation, unchecked.get(arg.name))):
                unwritten = None if arg.has_data else poison(arg, self._second)
                is_finite = np.isfinite(mismatch.element.view(dtype_of(arg.dtype))).all()
                kind = MismatchError if is_finite else CandidateError
                remark = f"; {UNTOUCHED}" * self._writes_more(arg, expectation)
                raise kind("wrong_result", expectation.describe(mismatch, unwritten) + remark)

    def _writes_more(self, arg: Arg, expectation: Expectation) -> bool:
        """Whether the output is wrong only where it was expected to keep the user's own contents."""
        if arg.role != "out" or not arg.is_supplied:
            return False
        (before,) = (region.master.content for region in self._contents if region.arg is arg)
        kept = (expectation.content == before).reshape(-1, DTYPE_BYTES[arg.dtype]).all(axis=1)
        got = expectation.completed(self._buffers.content(arg), kept.repeat(DTYPE_BYTES[arg.dtype]))
        return expectation.mismatch(got) is None

    def outputs(self) -> dict[str, Bytes]:
        """As `inspect` last found them. Valid until the next call."""
        return {arg.name: self._buffers.content(arg) for arg in self._outputs}

"""An emulated GPU's global memory."""

import itertools
from dataclasses import dataclass

import numpy as np
import numpy.typing as npt

from ptxopt.emulator.native import GLOBAL, WINDOW_BITS

Bytes = npt.NDArray[np.uint8]

_START = 1 << (WINDOW_BITS - 1)  # as GLOBAL_START in memory.c


class Watch:
    """Records which bytes of an allocation a launch accesses, and from which lines. It mirrors `watch_t` in state.h.

    Of the `flags` of each byte, the launch sets LOADED and STORED, and its caller may set UNSET and FOREIGN before.
    """

    LOADED, STORED, UNSET, FOREIGN = 1, 2, 4, 8
    _ACCESSES = ("load", "store", "unset load", "foreign load", "foreign store")

    def __init__(self, nbytes: int) -> None:
        self._content = np.zeros(4 * len(self._ACCESSES) + nbytes, np.uint8)
        self.address, self.flags = self._content.ctypes.data, self._content[4 * len(self._ACCESSES) :]

    def having(self, flags: int) -> npt.NDArray[np.bool_]:
        """For each byte, whether it has any of them."""
        return (self.flags & flags).astype(np.bool_)

    def line_of(self, access: str) -> int:
        """The PTX line of the first access of this kind, or 0."""
        return int(self._content[: 4 * len(self._ACCESSES)].view(np.uint32)[self._ACCESSES.index(access)])


@dataclass
class Allocation:
    """One buffer in emulated global memory."""

    address: int
    name: str
    content: Bytes
    marks: Bytes | None = None  # if set, each byte that a kernel writes is marked WRITTEN or ATOMIC here
    is_input: bool = False  # kernels should only read it, so the race check need not remember who does
    is_mapped: bool = False  # the host's own address of `content` reaches it too
    watch: Watch | None = None


class Memory:
    """Emulated global memory. Allocations lie so far apart that no stray index reaches from one into another."""

    def __init__(self) -> None:
        self.windows: dict[int, Allocation] = {}

    def adopt(self, content: Bytes, name: str) -> Allocation:
        """Let kernels use `content` in place."""
        taken = {each.content.ctypes.data >> WINDOW_BITS for each in self.windows.values() if each.is_mapped}
        window = next(each for each in itertools.count(GLOBAL) if each not in self.windows and each not in taken)
        self.windows[window] = Allocation((window << WINDOW_BITS) + _START, name, content)
        return self.windows[window]

    def allocate(self, nbytes: int, name: str) -> Allocation:
        """New memory holds NaNs, so that relying on its contents shows."""
        return self.adopt(np.full(nbytes, 0xFF, np.uint8), name)

    def free(self, address: int) -> None:
        if self.windows[address >> WINDOW_BITS].address != address:
            raise KeyError(address)
        del self.windows[address >> WINDOW_BITS]

    def view(self, address: int, nbytes: int) -> Bytes:
        """Raises KeyError unless the bytes lie within one allocation."""
        allocation = self.windows[address >> WINDOW_BITS]
        start = address - allocation.address
        if start < 0 or start + nbytes > allocation.content.size:
            raise KeyError(address)
        return allocation.content[start : start + nbytes]

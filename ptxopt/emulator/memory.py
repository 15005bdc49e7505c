"""An emulated GPU's global memory."""

from dataclasses import dataclass

import numpy as np
import numpy.typing as npt

from ptxopt.emulator.native import GLOBAL, WINDOW_BITS

Bytes = npt.NDArray[np.uint8]

_START = 1 << (WINDOW_BITS - 1)  # as GLOBAL_START in memory.c


@dataclass
class Allocation:
    """One buffer in emulated global memory."""

    address: int
    name: str
    content: Bytes
    marks: Bytes | None = None  # if set, each byte that a kernel writes is marked WRITTEN or ATOMIC here
    is_input: bool = False  # kernels should only read it, so the race check need not remember who does


class Memory:
    """Emulated global memory. Allocations lie so far apart that no stray index reaches from one into another."""

    def __init__(self) -> None:
        self.windows: dict[int, Allocation] = {}

    def adopt(self, content: Bytes, name: str) -> Allocation:
        """Let kernels use `content` in place."""
        window = next(window for window in range(GLOBAL, GLOBAL + len(self.windows) + 1) if window not in self.windows)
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

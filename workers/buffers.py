"""Sets and examines a runner's buffers for the checker, by way of the host."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from farm.records.kernel import Arg, Workload
from farm.workers.arrays import Array, Bytes
from farm.workers.compare import Expectation, Mismatch, same_bytes

GUARD_BYTES = 16384
_FILL_BLOCK = 1 << 20


class Master(NamedTuple):
    """Contents that never change, so that a device may keep a copy under their key."""

    key: Hashable
    content: Bytes


def input_masters(workload: Workload, data: Mapping[str, Bytes]) -> dict[str, Master]:
    return {name: Master((workload.key, name), content) for name, content in data.items()}


class Region(NamedTuple):
    """A part of a buffer's allocation, and what belongs there. Offset 0 is the start of its first guard zone."""

    arg: Arg
    offset: int
    master: Master


class Buffers:
    """A runner's buffers, as the checker fills and compares them."""

    def __init__(self, read: Callable[[str], Bytes], write: Callable[[str, int, Bytes], None]) -> None:
        self._read, self._write = read, write
        self._seen: dict[str, Bytes] = {}

    def restore(self, region: Region) -> None:
        self._write(region.arg.name, region.offset, region.master.content)

    def fill(self, arg: Arg, byte: int) -> None:
        block = np.full(min(arg.nbytes, _FILL_BLOCK), byte, np.uint8)
        for at in range(0, arg.nbytes, block.size):
            self._write(arg.name, GUARD_BYTES + at, block[: arg.nbytes - at])

    def differences(self, regions: Sequence[Region]) -> list[int | None]:
        """For each, an offset within the first element that is not as in its master. It begins a new examination."""
        self._seen = {}
        found: list[int | None] = []
        for arg, offset, master in regions:
            content = self._allocation(arg)[offset : offset + master.content.size]
            found.append(None if same_bytes(content, master.content) else int(np.argmax(content != master.content)))
        return found

    def mismatch(self, arg: Arg, expectation: Expectation, unchecked: Array | None) -> Mismatch | None:
        return expectation.mismatch(expectation.completed(self.content(arg), unchecked))

    def content(self, arg: Arg) -> Bytes:
        """Without the guard zones. Valid until the next call or write."""
        return self._allocation(arg)[GUARD_BYTES:-GUARD_BYTES]

    def distrust(self) -> None:
        """A kernel may have written anywhere, without it being noticed."""

    def _allocation(self, arg: Arg) -> Bytes:
        if arg.name not in self._seen:
            self._seen[arg.name] = self._read(arg.name)
        return self._seen[arg.name]

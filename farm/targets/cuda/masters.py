"""Keeps inputs and expected outputs on the GPU from one trial to the next."""

import functools
from collections.abc import Hashable
from typing import NamedTuple

from farm.targets.cuda.context import RESULT_WORDS, GpuContext, word
from farm.workers.buffers import Master

_SHARE_OF_MEMORY = 0.25


class _Copy(NamedTuple):
    address: int
    words: int
    checksum: list[int]


class Masters:
    """A stray write may reach a copy without a fault, so each job checks a copy's checksum before it relies on it."""

    def __init__(self, context: GpuContext) -> None:
        self._context, self._driver = context, context.driver
        self._copies: dict[Hashable, _Copy] = {}  # the longest unused first
        self._in_use: set[Hashable] = set()
        self._trusted: set[Hashable] = set()

    def begin_job(self) -> None:
        self._in_use.clear()
        self.distrust()

    def distrust(self) -> None:
        self._trusted.clear()

    def address(self, master: Master) -> int | None:
        """Of its copy, which stays there for the rest of the job. None if there is no room for one."""
        if master.key in self._trusted:
            return self._copies[master.key].address
        if (copy := self._copies.pop(master.key, None)) is None:
            if not self._make_room(words := -(-master.content.size // 8)):
                return None
            copy = self._uploaded(self._driver.allocate(8 * words), words, master)
        elif self._checksum(copy.address, copy.words) != copy.checksum:
            copy = self._uploaded(copy.address, copy.words, master)
        self._copies[master.key] = copy
        self._in_use.add(master.key)
        self._trusted.add(master.key)
        return copy.address

    def _make_room(self, words: int) -> bool:
        def fits() -> bool:
            total = 8 * (words + sum(copy.words for copy in self._copies.values()))
            # The candidate's scratch memory has yet to find room.
            is_spare = 2 * 8 * words <= self._driver.free_memory()
            return total <= _SHARE_OF_MEMORY * self._context.device.memory_bytes and is_spare

        idle = [key for key in self._copies if key not in self._in_use]
        while not fits():
            if not idle:
                return False
            self._driver.free(self._copies.pop(idle.pop(0)).address)
        return True

    def _uploaded(self, address: int, words: int, master: Master) -> _Copy:
        self._driver.upload(address, master.content)
        return _Copy(address, words, self._checksum(address, words))

    def _checksum(self, address: int, words: int) -> list[int]:
        self._context.clear_results()
        self._context.launch_over(words, "checksum", word(address), word(self._context.results))
        return self._context.read_results(RESULT_WORDS)


@functools.cache
def masters_of(context: GpuContext) -> Masters:
    return Masters(context)

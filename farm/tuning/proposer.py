"""Runs a task's study off the event loop, so that results are stored and jobs sent while a strategy thinks."""

import asyncio
import collections
import contextlib
import contextvars
import weakref
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from farm.records.candidate import Candidate, Observation
from farm.search.study import Study

T = TypeVar("T")

THREADS = 4

# Of each command: the threads that studies share, and one for those that must not run side by side.
_threads = weakref.WeakKeyDictionary[asyncio.AbstractEventLoop, tuple[ThreadPoolExecutor, ThreadPoolExecutor]]()


class Proposer:
    """A study gets one call at a time, and hears all results before each.

    Unless it `is_independent`, it shares one thread with all others of its kind: copies of a user's strategy may
    have state in common, and so has torch.
    """

    def __init__(self, make: Callable[[], Study], is_independent: bool) -> None:
        if (loop := asyncio.get_running_loop()) not in _threads:
            _threads[loop] = ThreadPoolExecutor(THREADS, "search"), ThreadPoolExecutor(1, "strategy")
        self._threads, self._make, self._turn = _threads[loop][not is_independent], make, asyncio.Lock()
        self._untold = collections.deque[Observation]()
        self._study: Study | None = None

    def tell(self, observation: Observation) -> None:
        self._untold.append(observation)

    async def call(self, work: Callable[[Study], T]) -> T:
        """A call that has begun is waited for even if this is cancelled, since it may be reading the store."""
        async with self._turn:
            call = self._threads.submit(contextvars.copy_context().run, self._serve, work)
            try:
                return await asyncio.wrap_future(call)
            finally:
                while not call.done():
                    with contextlib.suppress(asyncio.CancelledError, Exception):
                        await asyncio.wrap_future(call)

    def policy_of(self, candidate: Candidate) -> str | None:
        return self._study.policy_of(candidate) if self._study else None

    def close(self) -> None:
        """Free the study's memory."""
        self._study = None

    def _serve(self, work: Callable[[Study], T]) -> T:
        self._study = study = self._study or self._make()
        for _ in range(len(self._untold)):
            study.tell(self._untold.popleft())
        return work(study)

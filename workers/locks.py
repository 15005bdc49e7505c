"""Machine-wide locks, shared by every farm and every Ray node on the machine.

They are `flock`s, so the kernel releases them however their holder dies. A CPU timing first closes the
`gate`, which tells builds to pause, and then waits for all of them to let go of `busy`.
"""

import contextlib
import fcntl
import os
import re
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Self

from farm.records import lock_holders

# Not TMPDIR, which differs between users and between Ray nodes of one machine.
FOLDER = Path("/tmp")
_LOOK_S, _LOOKS = 2.0, 50


def _open(name: str) -> int:
    path = FOLDER / f"kernelfarm-{re.sub(r'[^A-Za-z0-9-]', '_', name)}.lock"
    flags = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK
    try:
        return os.open(path, flags)  # with O_CREAT, Linux refuses another user's file in /tmp
    except FileNotFoundError:
        descriptor = os.open(path, flags | os.O_CREAT)
        with contextlib.suppress(PermissionError):
            os.fchmod(descriptor, 0o444)
        return descriptor


@contextlib.contextmanager
def _exclusive(name: str) -> Iterator[None]:
    descriptor = _open(name)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        fcntl.flock(descriptor, fcntl.LOCK_UN)  # a process that a candidate forked may share the descriptor
        os.close(descriptor)


def device_lock(uid: str) -> contextlib.AbstractContextManager[None]:
    """Held for a whole measuring job, so that a device serves one at a time."""
    return _exclusive(f"device-{uid}")


@contextlib.contextmanager
def quiet_machine() -> Iterator[None]:
    """Pause every build on this machine. Another core is not enough: caches and memory are shared."""
    with _exclusive("gate"), _exclusive("busy"):
        yield


def awaited_holders() -> set[str]:
    """The other programs that keep this farm waiting for a whole second. Farms that take turns do not."""
    found = _holders_now()
    for _ in range(_LOOKS):
        if found:
            time.sleep(1 / _LOOKS)
            found &= _holders_now()
    return found


def _holders_now() -> set[str]:
    locks, us = lock_holders.locks_on(FOLDER.glob("kernelfarm-*.lock")), lock_holders.owner(os.getpid())
    awaited = {lock.path for lock in locks if lock.is_awaited and lock_holders.owner(lock.pid) == us}
    held = {(lock.path, lock_holders.owner(lock.pid)) for lock in locks if lock.path in awaited and not lock.is_awaited}
    return {f"waiting for {path}, which {lock_holders.described(pid)} holds" for path, pid in held if pid != us}


@contextlib.contextmanager
def telling_of_waits(say: Callable[[str], None]) -> Iterator[None]:
    """For a program that has a node of its own, and so no dispatcher to do it."""
    ended = threading.Event()

    def watch() -> None:
        said: set[str] = set()
        while not ended.wait(_LOOK_S):
            for text in awaited_holders() - said:
                said.add(text)
                say(text)

    threading.Thread(target=watch, daemon=True).start()
    try:
        yield
    finally:
        ended.set()


class BusyLock:
    """Held by whoever runs a build."""

    def __enter__(self) -> Self:
        self._gate, self._busy = _open("gate"), _open("busy")
        self._take()
        return self

    def __exit__(self, *_: object) -> None:
        os.close(self._gate)
        os.close(self._busy)

    def wanted(self) -> bool:
        """Whether a timing is waiting for the machine."""
        try:
            fcntl.flock(self._gate, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
        fcntl.flock(self._gate, fcntl.LOCK_UN)
        return False

    def stand_aside(self) -> None:
        """Let the timing run, and return when it is over."""
        fcntl.flock(self._busy, fcntl.LOCK_UN)
        self._take()

    def _take(self) -> None:
        fcntl.flock(self._gate, fcntl.LOCK_SH)
        fcntl.flock(self._busy, fcntl.LOCK_SH)
        fcntl.flock(self._gate, fcntl.LOCK_UN)

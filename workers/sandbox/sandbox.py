"""One call in a child process, with a deadline. The child is replaced when it fails, and dies with its owner."""

import contextlib
import ctypes
import mmap
import os
import pickle
import select
import signal
import socket
import time
from collections.abc import Callable, Collection
from multiprocessing.connection import Connection
from typing import Any, TypeVar

from farm.records.measurement import CandidateError, Status, WorkerError
from farm.workers.locks import BusyLock
from farm.workers.sandbox import lifeline
from farm.workers.sandbox.child import NOBODY, PULSE
from farm.workers.sandbox.forkserver import ForkServer

T = TypeVar("T")

_TICK_S = 0.25
_YIELDING_TICK_S = 0.002  # the longest that a CPU timing waits for a build to pause
_STDERR_BYTES = 1000
_CLOSE_ON_EXEC = 1
_OUTSIDE_SIGNALS = (signal.SIGKILL, signal.SIGTERM, signal.SIGHUP, signal.SIGINT)


def _memory_file() -> int:
    """Python's own `memfd_create` is missing from conda's builds."""
    libc = ctypes.CDLL(None, use_errno=True)
    if (descriptor := libc.memfd_create(b"pulse", _CLOSE_ON_EXEC)) < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return int(descriptor)


class ChildError(Exception):
    """The child died or ran past its deadline."""

    def __init__(self, status: Status, message: str, owner: int, killed: bool = False) -> None:
        super().__init__(message)
        self.status = status
        self.owner = owner  # what the child last passed to `step`
        self.killed = killed  # by a signal that comes from outside, so perhaps through no fault of its own


class _Child:
    def __init__(self, server: ForkServer, show_output: bool) -> None:
        self._server = server
        self._exit_code: int | None = None
        with contextlib.ExitStack() as theirs, contextlib.ExitStack() as ours:

            def owned(stack: contextlib.ExitStack, descriptor: int) -> int:
                stack.callback(os.close, descriptor)
                return descriptor

            near, far = socket.socketpair()
            self.connection = ours.enter_context(Connection(near.detach()))
            theirs.enter_context(far)
            line, line_end = os.pipe()
            owned(theirs, line)
            owned(ours, line_end)
            pulse = owned(theirs, _memory_file())
            os.ftruncate(pulse, PULSE.size)
            self.pulse = ours.enter_context(mmap.mmap(pulse, PULSE.size))
            # Nobody reads this pipe while the child lives. Once it is full writes fail, so a flood costs nothing.
            self._stderr, stderr = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
            owned(ours, self._stderr)
            owned(theirs, stderr)
            stdout = owned(theirs, os.open(os.devnull, os.O_WRONLY))
            outputs = (2, 2) if show_output else (stdout, stderr)
            self.pid = server.spawn([far.fileno(), line, pulse, *outputs])
            self._resources = ours.pop_all()
        self._poller = select.poll()
        self._poller.register(self.connection, select.POLLIN)

    def replied(self, timeout_s: float) -> bool:
        return bool(self._poller.poll(timeout_s * 1000))

    def signal(self, number: int) -> None:
        if self._exit_code is None:  # once it is collected, its id may be another's
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self.pid, number)

    def exit_code(self, wait_s: float = 0) -> int | None:
        deadline, pause = time.monotonic() + wait_s, 0.0005
        while self._exit_code is None:
            self._exit_code = self._server.exit_code(self.pid)
            if self._exit_code is not None or time.monotonic() >= deadline:
                break
            time.sleep(pause)
            pause = min(pause * 1.5, 0.05)
        return self._exit_code

    def last_words(self) -> str:
        try:
            text = os.read(self._stderr, 1 << 16)[-_STDERR_BYTES:].decode(errors="replace").strip()
        except BlockingIOError:
            return ""
        return f"\n{text}" if text else ""

    def end(self) -> None:
        self.signal(signal.SIGKILL)
        with self._resources, contextlib.suppress(WorkerError):
            self.exit_code(wait_s=10)


class Sandbox:
    """Runs one call at a time. The child is kept between calls until one fails or `discard` is called."""

    def __init__(self, server: ForkServer, show_output: bool = False) -> None:
        self._server = server
        self._show_output = show_output
        self._child: _Child | None = None

    def call(
        self,
        function: Callable[..., T],
        *arguments: Any,
        timeout_s: float,
        yielding: bool = False,
        harmless: Collection[Status] = (),
        is_cancelled: Callable[[], bool] = lambda: False,
    ) -> T:
        """Return `function(*arguments)`, or raise what it raised, or `ChildError`.

        The deadline starts anew with each `child.step`. A `yielding` call is paused, and its deadline
        with it, whenever a CPU timing runs on this machine. A candidate's `harmless` failures keep the child.
        Once the call `is_cancelled`, the child is killed, with a `WorkerError`.
        """
        if is_cancelled():
            raise WorkerError("cancelled")
        if self._child is not None and self._child.replied(0):
            self.discard()  # it died while idle
        if self._child is None:
            self._child = _Child(self._server, self._show_output)
        child = self._child
        try:
            with BusyLock() if yielding else contextlib.nullcontext() as busy:
                child.pulse[:] = PULSE.pack(time.monotonic(), NOBODY)
                try:
                    child.connection.send((function, arguments))
                    self._await_reply(child, timeout_s, busy, is_cancelled)
                    result, error = child.connection.recv()
                except (EOFError, OSError, pickle.UnpicklingError):
                    raise self._death(child) from None
            if error is not None:
                raise error
        except BaseException as failure:
            if not (isinstance(failure, CandidateError) and failure.status in harmless):
                self.discard()
            raise
        return result  # type: ignore[no-any-return]

    def discard(self) -> None:
        child, self._child = self._child, None
        if child is not None:
            child.end()

    close = discard

    def _await_reply(
        self, child: _Child, timeout_s: float, busy: BusyLock | None, is_cancelled: Callable[[], bool]
    ) -> None:
        paused_s = 0.0
        next_look = time.monotonic() + _TICK_S
        while not child.replied(_YIELDING_TICK_S if busy else _TICK_S):
            if busy and busy.wanted():
                start = time.monotonic()
                child.signal(signal.SIGSTOP)
                busy.stand_aside()
                child.signal(signal.SIGCONT)
                paused_s += (pause_s := time.monotonic() - start)
                next_look += pause_s
            if time.monotonic() < next_look:
                continue
            if is_cancelled():
                raise WorkerError("cancelled")
            # If this look is very late, the whole machine stood still, and the child with it.
            paused_s += late_s if (late_s := time.monotonic() - next_look) > 4 * _TICK_S else 0
            next_look = time.monotonic() + _TICK_S
            began, owner = PULSE.unpack(child.pulse)
            is_overdue = time.monotonic() - began - paused_s > timeout_s
            if lifeline.is_stopped(child.pid, whole_group=is_overdue):
                raise ChildError("timeout", "was stopped by a signal", owner, killed=True)
            if is_overdue:
                raise ChildError("timeout", f"did not finish within {timeout_s:g} s", owner)
            # A process that the candidate forked can hold the connection open after the child is gone.
            if child.exit_code() is not None and not child.replied(0):
                raise EOFError

    @staticmethod
    def _death(child: _Child) -> ChildError:
        code = child.exit_code(wait_s=5)
        _, owner = PULSE.unpack(child.pulse)
        if code is None:
            cause = "broke the connection to its sandbox"
        elif code >= 0:
            cause = f"called exit({code})"
        else:
            name = signal.Signals(-code).name if -code in set(signal.Signals) else f"signal {-code}"
            cause = f"died of {name} ({signal.strsignal(-code)})"
        killed = code is not None and -code in _OUTSIDE_SIGNALS
        return ChildError("crash", cause + child.last_words(), owner, killed)

"""A process that has the imports done and forks sandbox children, in about a millisecond each.

A worker cannot fork safely, since it has threads, and a new interpreter takes a hundred times longer.
"""

import contextlib
import gc
import importlib
import os
import signal
import socket
import struct
import subprocess
import sys
import threading
from collections.abc import Mapping, Sequence

from farm.records.measurement import WorkerError
from farm.records.passwords import without_passwords
from farm.workers.sandbox import child, lifeline

_NUMBER = struct.Struct("q")
_SPAWN = 0  # any other request is the id of a child whose exit status is wanted
_RUNNING = 1 << 32
_SILENCE_S = 60.0  # a server that takes longer to answer, its imports included, is frozen


class ForkServer:
    """The owner's handle. It starts the server on first use, and again if the server was killed."""

    def __init__(self, preload: Sequence[str], environment: Mapping[str, str] | None = None) -> None:
        self._preload = preload
        # A BLAS thread pool would spin beside the timings, and does not survive a fork well.
        self._environment = {**without_passwords(os.environ), **(environment or {}), "OPENBLAS_NUM_THREADS": "1"}
        self._lock = threading.Lock()
        self._server: tuple[subprocess.Popen[bytes], socket.socket] | None = None
        self._closed = False

    def spawn(self, descriptors: Sequence[int]) -> int:
        """Fork a child that runs `child.serve` on these descriptors, and return its process id."""
        return self._ask(_SPAWN, descriptors)

    def exit_code(self, pid: int) -> int | None:
        """Collect a child that has ended: its exit status, or minus its signal. None while it runs."""
        code = self._ask(pid, ())
        return None if code == _RUNNING else code

    def close(self) -> None:
        with self._lock:
            self._closed = True
            self._stop()

    def _ask(self, request: int, descriptors: Sequence[int]) -> int:
        with self._lock:
            if self._closed:
                raise WorkerError("the sandbox is closed")
            if self._server is None:
                self._server = self._start()
            channel = self._server[1]
            try:
                socket.send_fds(channel, [_NUMBER.pack(request)], descriptors)
                return int(_NUMBER.unpack(channel.recv(_NUMBER.size))[0])
            except (OSError, struct.error):
                self._stop()
                raise WorkerError("the sandbox's fork server died or froze") from None

    def _start(self) -> tuple[subprocess.Popen[bytes], socket.socket]:
        ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        ours.settimeout(_SILENCE_S)
        with theirs:
            process = subprocess.Popen(
                [*lifeline.python_command(__name__), str(theirs.fileno()), *self._preload],
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                env=self._environment,
                start_new_session=True,  # Ctrl-C is the coordinator's to handle
            )
        return process, ours

    def _stop(self) -> None:
        if self._server is not None:
            process, channel = self._server
            self._server = None
            channel.close()
            try:
                process.wait(1)
            except subprocess.TimeoutExpired:
                process.kill()
                process.wait()


def _end_strays(known: set[int]) -> None:
    """End what a child left behind, such as a daemon that a candidate started."""
    for pid in set(lifeline.children()) - known:
        os.kill(pid, signal.SIGKILL)
        os.waitpid(pid, os.WNOHANG)


def _collect(pid: int, known: set[int]) -> int:
    if pid not in known:  # a child of an earlier server, which died with it
        return -signal.SIGKILL
    ended, status = os.waitpid(pid, os.WNOHANG)
    if not ended:
        return _RUNNING
    known.remove(pid)
    _end_strays(known)
    return os.waitstatus_to_exitcode(status)


def main() -> None:
    channel = socket.socket(fileno=int(sys.argv[1]))
    for module in sys.argv[2:]:
        with contextlib.suppress(Exception):  # the child that needs it will say what is missing or broken
            importlib.import_module(module)
    gc.freeze()  # a collection in a child would copy every page that holds an object
    lifeline.adopt_orphans()
    known: set[int] = set()
    with contextlib.suppress(ConnectionError):
        while True:
            message, descriptors, _, _ = socket.recv_fds(channel, _NUMBER.size, 8)
            if not message:
                break
            (request,) = _NUMBER.unpack(message)
            if request != _SPAWN:
                channel.send(_NUMBER.pack(_collect(request, known)))
                continue
            pid = os.fork()
            if pid == 0:
                try:
                    channel.close()
                    child.serve(*descriptors)
                finally:
                    os._exit(1)
            with contextlib.suppress(OSError):
                os.setpgid(pid, pid)  # the child does too; the group must exist before the owner signals it
            for descriptor in descriptors:
                os.close(descriptor)
            known.add(pid)
            channel.send(_NUMBER.pack(pid))
    # Each death can hand over more orphans.
    while pids := lifeline.children():
        for pid in pids:
            os.kill(pid, signal.SIGKILL)
            os.waitpid(pid, 0)
    os._exit(0)

"""The inside of a sandbox: the loop that serves calls, and the pulse by which a call shows progress."""

import contextlib
import ctypes
import mmap
import os
import resource
import struct
import time
import traceback
from collections.abc import Iterator
from multiprocessing.connection import Connection
from pathlib import Path

from farm.records.errors import FarmError
from farm.records.measurement import CandidateError, WorkerError
from farm.workers.sandbox import lifeline

# In memory shared with the owner: when the current step began, and which build it belongs to.
PULSE = struct.Struct("dq")
NOBODY = -1
_TIMEOUT_S = 600.0  # not endless: a candidate that has corrupted the process can hang our own code

_pulse = mmap.mmap(-1, PULSE.size)  # outside a sandbox nobody reads it


def step(owner: int = NOBODY) -> None:
    """Begin a step with a fresh deadline. A crash or a hang in it is blamed on the build numbered `owner`."""
    _pulse[:] = PULSE.pack(time.monotonic(), owner)


@contextlib.contextmanager
def waiting(owner: int = NOBODY) -> Iterator[None]:
    """Stop the deadline's clock, for waits and for work that are no candidate's doing."""
    _pulse[:] = PULSE.pack(time.monotonic() + _TIMEOUT_S, owner)
    try:
        yield
    finally:
        step(owner)


def paused() -> contextlib.AbstractContextManager[None]:
    """As `waiting`, but a crash is still blamed on the build whose step this is."""
    return waiting(PULSE.unpack(_pulse)[1])


def postpone(seconds: float) -> None:
    """Give the present step that much longer."""
    began, owner = PULSE.unpack(_pulse)
    _pulse[:] = PULSE.pack(began + seconds, owner)


def renew() -> None:
    """Start the step's deadline again, for long work that is seen to advance."""
    began, owner = PULSE.unpack(_pulse)
    _pulse[:] = PULSE.pack(max(began, time.monotonic()), owner)


def serve(channel: int, line: int, pulse: int, stdout: int, stderr: int) -> None:
    """Run the calls that arrive on `channel` until it closes."""
    global _pulse
    os.setpgid(0, 0)
    lifeline.die_with_parent()
    lifeline.tie_group_to(line)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with contextlib.suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")  # short of memory, lose a candidate, not a node
    os.dup2(stdout, 1)
    os.dup2(stderr, 2)
    _pulse = mmap.mmap(pulse, PULSE.size)
    connection = Connection(channel)
    libc = ctypes.CDLL(None)
    reply: tuple[object, Exception | None]
    while True:
        function, arguments = connection.recv()
        try:
            reply = (function(*arguments), None)
        except (CandidateError, WorkerError, FarmError) as error:
            reply = (None, error)
        except (OSError, MemoryError) as error:
            reply = (None, WorkerError(f"{type(error).__name__}: {error}"))
        except Exception:
            reply = (None, WorkerError(traceback.format_exc()))
        libc.fflush(None)
        connection.send(reply)

"""Ways to have the kernel end a process when its owner dies, even by `kill -9`."""

import ctypes
import fcntl
import os
import signal
import sys
from pathlib import Path

PACKAGES = ("farm", "kernelgen", "ptxopt")  # all that kernelfarm installs
ROOT = Path(__file__).parents[3]  # the folder that holds them

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36

# The pipes that this process's group is tied to. A tie lasts only while its pipe has a reader, and this process may be
# killed before its owner, so a program that it starts must inherit them.
TIES: list[int] = []


def _prctl(option: int, value: int) -> None:
    ctypes.CDLL(None).prctl(option, ctypes.c_ulong(value), 0, 0, 0)


def die_with_parent() -> None:
    _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def adopt_orphans() -> None:
    """Become the parent of every descendant whose own parent dies."""
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)


def tie_group_to(pipe: int) -> None:
    """Have this whole process group killed when the write end of `pipe` closes.

    `die_with_parent` reaches one process; a compiler is several. The owner never writes to the pipe, so
    the only event on it is the hang-up, and the kernel's notice of that event is set to be SIGKILL.
    """
    TIES.append(pipe)
    fcntl.fcntl(pipe, fcntl.F_SETOWN, -os.getpgrp())
    fcntl.fcntl(pipe, fcntl.F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(pipe, fcntl.F_SETFL, os.O_ASYNC | os.O_NONBLOCK)
    try:
        os.read(pipe, 1)
    except BlockingIOError:
        return
    os.killpg(0, signal.SIGKILL)  # the owner went before the line was tied


def children() -> list[int]:
    """The process ids of this process's children, dead ones included."""
    lists = Path("/proc/self/task").glob("*/children")
    return [int(pid) for path in lists for pid in path.read_text().split()]


def python_command(module: str) -> list[str]:
    """A command that runs `module.main()` from this copy of the project, whatever the working folder holds."""
    # Only our own packages are pinned: `ROOT` may be site-packages, which must not overtake the standard library.
    code = (
        f"import sys; sys.path.insert(0, sys.argv.pop(1)); import {', '.join(PACKAGES)}; del sys.path[0]; "
        f"import {module} as module; module.main()"
    )
    return [sys.executable, "-P", "-c", code, str(ROOT)]


def is_stopped(leader: int, whole_group: bool) -> bool:
    """Whether a signal has stopped the leader of a process group, or any of the group."""
    paths = Path("/proc").glob("[0-9]*") if whole_group else [Path("/proc", str(leader))]
    return any(_state(path, leader) == "T" for path in paths)


def _state(process: Path, group: int) -> str | None:
    """Its letter, or None if it is gone or of another group."""
    try:
        state, _, its_group = (process / "stat").read_text().rpartition(")")[2].split()[:3]
    except (OSError, ValueError):
        return None
    return state if int(its_group) == group else None

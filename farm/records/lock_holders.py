"""Who holds a file lock on this machine, from the kernel's list."""

import contextlib
import os
import pwd
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from farm.records.passwords import hidden

_OUR_SERVICES = "import kernelgen, ptxopt, records, workers"  # in the command line of each


class Lock(NamedTuple):
    """A file lock, as the operating system lists it."""

    path: Path
    pid: int
    is_exclusive: bool
    is_awaited: bool


def locks_on(paths: Iterable[Path]) -> list[Lock]:
    files, found = {}, []
    for path in paths:
        with contextlib.suppress(OSError):
            files[path.stat().st_ino] = path
    with contextlib.suppress(OSError):
        for line in Path("/proc/locks").read_text().splitlines():
            *_, mode, pid, file, _, _ = line.split()
            if (path_ := files.get(int(file.rpartition(":")[2]) if ":" in file else 0)) and int(pid) > 0:
                found.append(Lock(path_, int(pid), mode == "WRITE", "->" in line))
    return found


def _command(pid: int) -> str:
    return os.fsdecode(Path(f"/proc/{pid}/cmdline").read_bytes()).replace("\0", " ").strip()


def owner(pid: int) -> int:
    """The process itself or, of a farm's worker or sandbox, the farm."""
    with contextlib.suppress(OSError):
        while _OUR_SERVICES in _command(pid):
            pid = int(Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[1])
    return pid


def described(pid: int) -> str:
    try:
        user = pwd.getpwuid(Path(f"/proc/{pid}").stat().st_uid).pw_name
        return f"process {pid} of {user} ({hidden(_command(pid))[:200]})"
    except (OSError, KeyError):
        return f"process {pid}"

"""A module of ours that runs as a process, with a connection to its owner. It dies with its owner, even by kill -9."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from multiprocessing.connection import Connection
from pathlib import Path

from farm.records.passwords import without_passwords
from farm.workers.sandbox import lifeline
from ptxopt.file_cache import default_folder


def worker_environment() -> dict[str, str]:
    """This process's, for one that runs in another folder and must not import the user's modules by accident."""
    environment = {**without_passwords(os.environ), "FARM_CACHE": str(default_folder())}
    paths = [Path(path).resolve() for path in environment.get("PYTHONPATH", "").split(os.pathsep)]
    return environment | {"PYTHONPATH": os.pathsep.join(str(path) for path in paths if path != Path.cwd().resolve())}


class Service:
    """The owner's end. The module's `main` runs in an empty folder below `folder`, and calls `connect_to_owner`."""

    def __init__(self, module: str, folder: Path, environment: Mapping[str, str]) -> None:
        empty = Path(tempfile.mkdtemp(dir=folder))
        self._log = empty.with_suffix(".log")
        near, far = socket.socketpair()
        line, self._line = os.pipe()
        with far, self._log.open("wb") as log:
            self._process = subprocess.Popen(
                [*lifeline.python_command(module), str(far.fileno()), str(line)],
                pass_fds=[far.fileno(), line],
                cwd=empty,
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,  # Ctrl-C is the coordinator's to handle
            )
        os.close(line)
        self.connection = Connection(near.detach())

    def kill(self) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        os.close(self._line)
        self._process.wait()

    def last_words(self) -> str:
        """The end of its output, as indented lines."""
        lines = self._log.read_text(errors="replace").strip().splitlines()
        return "".join(f"\n  {line[:300]}" for line in lines[-3:])


def connect_to_owner() -> Connection:
    """The service's end. The descriptor stays open to the very end, so a traceback is in the log before it closes."""
    channel, line = map(int, sys.argv[1:])
    for descriptor in (channel, line):
        os.set_inheritable(descriptor, False)
    lifeline.tie_group_to(line)
    return Connection(os.dup(channel))

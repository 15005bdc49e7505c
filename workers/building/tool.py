"""Running a compiler, and telling the candidate's faults from the machine's."""

import math
import os
import re
import resource
import signal
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path

from farm.records.measurement import CandidateError, WorkerError
from farm.records.passwords import without_passwords
from farm.workers.sandbox import lifeline

MEMORY_LIMIT_BYTES = 8 << 30
MESSAGE_CHARS = 4000
_KEPT_BYTES = 1 << 20
_MACHINE_FAULT = re.compile(
    r"^(?! +\d* +\|).*(No space left on device|Disk quota exceeded|(Killed|Terminated) signal terminated"
    r"|unable to execute command: (Killed|Terminated)|terminated with signal (9|15)\b).*",
    re.MULTILINE,
)


def compile_error(log: str) -> CandidateError:
    """A compiler's log as a failure. A long one is cut so that the first error is kept."""
    log = log.strip()
    if len(log) > MESSAGE_CHARS:
        first = re.search(r"^.*\b(error|undefined reference)\b", log, re.MULTILINE)
        log = log[first.start() if first else 0 :][:MESSAGE_CHARS] + " ..."
    return CandidateError("compile_error", log)


def run_tool(
    command: Sequence[str],
    folder: Path,
    pass_fds: Sequence[int] = (),
    environment: Mapping[str, str] | None = None,
    timeout_s: float | None = None,
) -> str:
    """Run a compiler in `folder`, and return the start of what it printed.

    The sandbox keeps the deadline. `timeout_s` is for a caller that has stopped that clock.
    """
    variables = {**without_passwords(os.environ), **(environment or {})}
    with subprocess.Popen(
        command,
        cwd=folder,
        # ccache would try to read the list of headers back from its pipe. The node has a cache of its own.
        env={**variables, "TMPDIR": str(folder), "LC_ALL": "C", "CCACHE_DISABLE": "1"},
        pass_fds=[*pass_fds, *lifeline.TIES],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
    ) as process:
        assert process.stdout is not None
        # A runaway macro or template must not take the node's memory.
        _limit(process.pid, resource.RLIMIT_AS, MEMORY_LIMIT_BYTES, MEMORY_LIMIT_BYTES)
        if timeout_s:  # of CPU time, so that neither a pause for a timing nor a busy machine counts
            _limit(process.pid, resource.RLIMIT_CPU, math.ceil(timeout_s), math.ceil(timeout_s) + 5)
        log = process.stdout.read(_KEPT_BYTES).decode(errors="replace")
        while process.stdout.read(_KEPT_BYTES):
            pass
    if timeout_s and process.returncode == -signal.SIGXCPU:
        raise CandidateError("timeout", f"the compiler did not finish within {timeout_s:g} s")
    if process.returncode == 0:
        return log
    if fault := _MACHINE_FAULT.search(log):
        raise WorkerError(fault.group())
    if process.returncode in (-9, -15):
        raise WorkerError(f"{Path(command[0]).name} was killed")
    raise compile_error(log or f"{Path(command[0]).name} ended with status {process.returncode}")


def _limit(pid: int, kind: int, soft: int, hard: int) -> None:
    try:
        resource.prlimit(pid, kind, (soft, hard))
    except (ProcessLookupError, PermissionError, ValueError):
        return  # it has ended already, or a tighter limit is in force

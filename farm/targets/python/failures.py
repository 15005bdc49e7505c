"""Turns what a function raises into its candidate's failure, and keeps compiling from looking like a hang."""

import contextlib
import errno
import subprocess
import sys
import threading
import traceback
from collections.abc import Iterator
from pathlib import Path

from farm.records.errors import FarmError
from farm.records.measurement import CandidateError, MisfitError, Status, WorkerError
from farm.targets.cuda.context import failing_as
from farm.targets.cuda.libcuda import DriverError
from farm.workers.building.tool import MESSAGE_CHARS
from farm.workers.sandbox import child
from farm.workers.user_code import installed_folders

# By the name of a class, since their libraries may be missing.
_STATUSES: dict[str, Status] = {
    **dict.fromkeys(["CompilationError", "PTXASError", "CompileException", "BackendCompilerFailed"], "compile_error"),
    "OutOfMemoryError": "launch_error",
}
_NO_DRIVER = "0 active drivers"  # Triton's words
_TICK_S, _LONGEST_COMPILER_S = 0.1, 900.0


def _place(error: BaseException, file: str) -> str:
    """The last line of the user's own code that led to it. A pickle keeps the lines of a function, but not its file."""
    frames = traceback.extract_tb(error.__traceback__)
    theirs = [each for each in frames if not each.filename.startswith((*installed_folders(), "<frozen"))]
    if not theirs:
        return file
    name = Path(theirs[-1].filename).name
    return f"{file if name == '<dynamic-code>' else name}, line {theirs[-1].lineno}"


@contextlib.contextmanager
def blaming_function(file: str, status: Status = "crash") -> Iterator[None]:
    """`file` is the name of the one that defines it."""
    try:
        yield
    except (CandidateError, WorkerError):
        raise
    except (Exception, SystemExit) as error:
        if isinstance(error, DriverError):
            with failing_as(status):
                raise
        if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise
        names = [each.__name__ for each in type(error).__mro__]
        cause = str(error) if isinstance(error, FarmError) else f"{names[0]}: {error}".removesuffix(": ")
        if "CompilationError" in names:  # it quotes the kernel first, and the function that it calls is its cause
            innermost: BaseException = error
            while innermost.__cause__:
                innermost = innermost.__cause__
            cause = f"{getattr(innermost, 'error_message', None) or repr(innermost)}\n{cause}"
        if _NO_DRIVER in cause:
            cause = "it launches a Triton kernel, and there is no GPU; try --device emulator:sm_80"
        message = f"{_place(error, file)}: {cause}"[:MESSAGE_CHARS]
        if "OutOfResources" in names:
            raise MisfitError("launch_error", message) from None
        raise CandidateError(next((_STATUSES[each] for each in names if each in _STATUSES), status), message) from None


def _awaits_a_program() -> bool:
    stacks = map(traceback.walk_stack, sys._current_frames().values())
    return any(frame.f_code.co_filename == subprocess.__file__ for stack in stacks for frame, _ in stack)


@contextlib.contextmanager
def compiling(seconds: float) -> Iterator[None]:
    """Put the deadline off by so much, and by the time spent waiting for other programs, such as ninja or nvcc."""

    def watch() -> None:
        for _ in range(int(_LONGEST_COMPILER_S / _TICK_S)):
            if done.wait(_TICK_S):
                return
            child.postpone(_TICK_S * _awaits_a_program())

    child.postpone(seconds)
    done, watcher = threading.Event(), threading.Thread(target=watch, daemon=True)
    watcher.start()
    try:
        yield
    finally:
        done.set()
        watcher.join()

"""Lets `Build.reads` hold a compiler that only some builds need, and that the toolchain's name therefore leaves out.

Its place there is not a path but a shell's `${VARIABLE:-default}`, since the environment may choose another program.
"""

import functools
import os
import re
import shlex
import shutil
import subprocess
from collections.abc import Iterable

from farm.records.digest import FileDigests, digest, file_digests

_CHOICE = re.compile(r"\$\{(\w+):-(.*)\}")


def choice(variable: str, default: str) -> str:
    return f"${{{variable}:-{default}}}"


def chosen(variable: str, default: str) -> tuple[str, ...]:
    return tuple(shlex.split(os.environ.get(variable, "").strip() or default))


@functools.cache
def _banner(command: tuple[str, ...], content: str | None) -> bytes:
    """A wrapper such as ccache stays as it is when the compiler behind it changes."""
    return subprocess.run([*command, "--version"], capture_output=True, stdin=subprocess.DEVNULL).stdout


def _command_digest(variable: str, default: str) -> str | None:
    try:
        if (path := shutil.which((command := chosen(variable, default))[0])) is None:
            return None
        return digest(command[1:], _banner(command, file_digests([path])[path]).partition(b"\n")[0])[:16]
    except (OSError, ValueError):
        return None


def read_digests(reads: Iterable[str]) -> FileDigests:
    """What these files and choices of a command are on this node now."""
    matches = {each: _CHOICE.fullmatch(each) for each in reads}
    commands = {each: _command_digest(match[1], match[2]) for each, match in matches.items() if match}
    return {**file_digests(each for each in matches if each not in commands), **commands}

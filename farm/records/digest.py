"""Content keys."""

import dataclasses
import functools
import hashlib
import json
import os
import re
import shlex
import shutil
import stat
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

FileDigests = Mapping[str, str | None]  # by absolute path; None for a file that is not there
ON_PATH = "$PATH/"  # before a program's name, in the place of a path: whichever file the shell would run
_CHOICE = re.compile(r"\$\{(\w+):-(.*)\}")  # in the place of a path too: the command in a variable, or a default


def _plain(value: Any) -> Any:
    if isinstance(value, bytes):
        return hashlib.sha256(value).hexdigest()
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return vars(value)
    raise TypeError(f"cannot key a {type(value).__name__}")


def digest(*parts: Any) -> str:
    """A 128-bit key of JSON values, bytes and dataclasses. The order of a dict's keys does not count."""
    text = json.dumps(parts, sort_keys=True, default=_plain)
    return hashlib.sha256(text.encode()).hexdigest()[:32]


@functools.lru_cache(maxsize=16384)
def _content_digest(path: str, *identity: int) -> str:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def file_digest(path: str | Path) -> str:
    """Raises `OSError`. A file that has not changed is read once."""
    if not stat.S_ISREG((status := os.stat(path)).st_mode):  # reading a pipe or a device might never end
        raise OSError(0, "it is not a regular file")
    return _content_digest(str(path), status.st_dev, status.st_ino, status.st_size, status.st_ctime_ns)


def choice_key(variable: str, default: str) -> str:
    """What `file_digests` takes for the compiler that `chosen_command` gives."""
    return f"${{{variable}:-{default}}}"


def chosen_command(variable: str, default: str) -> tuple[str, ...]:
    return tuple(shlex.split(os.environ.get(variable, "").strip() or default))


@functools.cache
def _compiler_digest(command: tuple[str, ...], program_digest: str) -> str:
    """By its version, since a wrapper such as ccache stays as it is when the compiler behind it changes."""
    import subprocess

    banner = subprocess.run([*command, "--version"], capture_output=True, stdin=subprocess.DEVNULL).stdout
    return digest(command[1:], banner.partition(b"\n")[0])


def file_digests(paths: Iterable[str | Path]) -> FileDigests:
    def short(path: str | Path) -> str | None:
        if isinstance(path, str) and path.startswith(ON_PATH):
            path = shutil.which(path.removeprefix(ON_PATH)) or ""
        try:
            if isinstance(path, str) and (choice := _CHOICE.fullmatch(path)):
                command = chosen_command(choice[1], choice[2])
                return _compiler_digest(command, file_digest(shutil.which(command[0]) or ""))[:16]
            return file_digest(path)[:16]
        except (OSError, ValueError):
            return None

    return {str(path): short(path) for path in paths}


def differing(earlier: FileDigests, later: FileDigests) -> list[str]:
    """The paths that both have, with different contents."""
    return [path for path, content in earlier.items() if later.get(path, content) != content]

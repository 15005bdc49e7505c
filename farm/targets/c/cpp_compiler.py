"""Finds the C++ compiler, and sorts a spec's flags between it and the C compiler."""

import os
import re
import shlex
import shutil
from collections.abc import Iterator, Sequence

from farm.records.digest import FileDigests, choice_key, chosen_command, file_digests
from farm.records.errors import FarmError

_DRIVERS = {"gcc": "g++", "clang": "clang++", "cc": "c++", "icx": "icpx", "icc": "icpc", "mpicc": "mpicxx"}
_DRIVER = re.compile(rf"(?<![^/-])({'|'.join(_DRIVERS)})(?=(-[\d.]+)?$)")  # as in /opt/bin/aarch64-linux-gnu-gcc-12
_FOR_C = re.compile(r"-std=[^+]*|-ansi|-W(strict-prototypes|missing-prototypes|old-style-definition|implicit.*int)")
_FOR_CPP = re.compile(r"-std=.*\+\+.*|-stdlib=.*|-f(no-)?(rtti|permissive|coroutines|concepts|(template|constexpr)-.*)")
_FOR_LINKER = re.compile(r"-[lL].*|-Wl,.*|-static-.*|-fuse-ld=.*|-rdynamic|[^-].*\.so[.\d]*")


def _default(c_compiler: Sequence[str]) -> str:
    words = [_DRIVER.sub(lambda match: _DRIVERS[match[1]], word) if word[0] != "-" else word for word in c_compiler]
    return shlex.join(cpp_flags(words)) if words != list(c_compiler) else "c++"


def cpp_compiler(c_compiler: Sequence[str]) -> tuple[str, ...]:
    """The command in CXX, or else the driver that goes with the C compiler."""
    try:
        command = chosen_command("CXX", _default(c_compiler))
    except ValueError as error:
        raise FarmError(f"CXX is not a command: {error}") from None
    if shutil.which(command[0]):
        return command
    if os.environ.get("CXX", "").strip():
        raise FarmError(f"the C++ compiler {command[0]!r} that CXX names was not found; install it or unset CXX")
    raise FarmError(f"this kernel has C++ in it, but {command[0]} was not found; install it, or name a compiler in CXX")


def cpp_compiler_key(c_compiler: Sequence[str]) -> FileDigests:
    """For `Build.reads`."""
    return file_digests([choice_key("CXX", _default(c_compiler))])


def _without(flags: Sequence[str], *options: str) -> Iterator[str]:
    """Without these options and their values, whether joined to them or in the next word."""
    words = iter(flags)
    for word in words:
        if word in options:
            next(words, None)
        elif word not in [f"{option}c++" for option in options]:
            yield word


def cpp_flags(flags: Sequence[str]) -> list[str]:
    """Each file's suffix says what it is, so there is no -x."""
    return [flag for flag in _without(flags, "-x") if not _FOR_C.fullmatch(flag)]


def c_object_flags(flags: Sequence[str]) -> list[str]:
    """For a C file that is compiled apart, to be linked with C++."""
    kept = _without(flags, "-x", "-Xlinker", "-l", "-z")
    return [flag for flag in kept if not _FOR_CPP.fullmatch(flag) and not _FOR_LINKER.fullmatch(flag)]

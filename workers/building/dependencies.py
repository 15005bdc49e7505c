"""Asks a C compiler which of the node's own headers and libraries a build has read."""

import contextlib
import functools
import os
import re
import subprocess
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from farm.records.candidate import Config
from farm.records.digest import FileDigests, file_digests
from farm.records.measurement import CandidateError
from farm.workers.building.macros import definition, unguarded_definitions
from farm.workers.building.tool import run_tool

_SEARCH_PATHS = ("CPATH", "C_INCLUDE_PATH", "CPLUS_INCLUDE_PATH")
_WORD = re.compile(r"(?:\\[ #]|[^\s])+")  # as make reads it
_INCLUDED = re.compile(rb"include[ \t(]*[<\"]([^<>\"\n]+)")
_TEXTS = (".c", ".cpp", ".h", ".inc", ".cuh", ".hpp", ".metal", ".in")

_recordings: list[tuple[Config, dict[str, str | None]]] = []  # a sandbox makes one build at a time


@functools.cache
def _own_headers(compiler: tuple[str, ...]) -> str:
    """The compiler's version stands for them."""
    asked = subprocess.run([*compiler, "-print-file-name=include"], capture_output=True, text=True)
    return os.path.join(asked.stdout.strip() or os.devnull, "")


def shadows(folder: Path) -> FileDigests:
    """Where a new header would take the place of one that the sources include."""
    folders = [each for name in _SEARCH_PATHS for each in os.environ.get(name, "").split(os.pathsep)]
    texts = [path.read_bytes() for path in folder.iterdir() if path.suffix in _TEXTS]
    names = {os.fsdecode(name) for text in texts for name in _INCLUDED.findall(text)}
    return file_digests(
        os.path.join(each, name)
        for each in filter(os.path.isabs, [*folders, "/usr/local/include"])
        for name in sorted(names)
        if "\0" not in name and not os.path.exists(folder / name)
    )


def run_listing(command: Sequence[str], folder: Path) -> tuple[list[str], str]:
    """The words of the make rules that the compiler writes, and its log."""
    # With several sources, each would overwrite a file.
    reading, writing = os.pipe()
    with open(reading, "rb") as pipe, ThreadPoolExecutor(1) as thread:
        rules = thread.submit(pipe.read)
        try:
            log = run_tool([*command, "-MD", "-MF", f"/dev/fd/{writing}"], folder, [writing])
        finally:
            os.close(writing)
    words = _WORD.findall(os.fsdecode(rules.result()).replace("\\\n", " "))
    return [re.sub(r"\\([ #])", r"\1", word).replace("$$", "$") for word in words], log


@functools.lru_cache(maxsize=4096)
def _definitions(header: str, content: str | None, names: tuple[str, ...]) -> dict[str, str]:
    is_text = content is not None and not re.search(r"\.(a|so)(\.\d+)*$", header)
    return unguarded_definitions(Path(header).read_bytes(), names) if is_text else {}


def refuse_redefinitions(command: Sequence[str], folder: Path, reads: FileDigests, macros: Config) -> None:
    """A header of the node's cannot be rewritten, as the spec's own files are."""
    found = (_definitions(path, content, tuple(macros)) for path, content in reads.items())
    places = {name: path + line for path, its in zip(reads, found, strict=True) for name, line in its.items()}
    if not places:
        return
    at = command.index("-o")
    final = run_tool([*command[:at], *command[at + 2 :], "-E", "-dM", "-w"], folder).encode()
    for name, place in places.items():
        own = b"".join(definition(name, macros[name]).split())
        if any(b"".join(line.split()) != own for line in re.findall(rb"(?m)^#define %s\b.*" % name.encode(), final)):
            raise CandidateError("compile_error", f"{place}: error: redefines {name}; rename it, or set `macro_prefix`")


@contextlib.contextmanager
def recording(macros: Config) -> Iterator[dict[str, str | None]]:
    """Collects what `run_compiler` reads for one build, whose macros no header may redefine."""
    _recordings.append((macros, reads := dict[str, str | None]()))
    try:
        yield reads
    finally:
        _recordings.pop()


def record(reads: FileDigests) -> None:
    """For a toolchain that finds out by itself what its compiler reads."""
    if _recordings:
        _recordings[-1][1].update(reads)


def run_compiler(compiler: Sequence[str], arguments: Sequence[str], folder: Path) -> None:
    """As `run_tool`."""
    if not _recordings:
        run_tool([*compiler, *arguments], folder)
        return
    libraries = [flag[2:] for flag in arguments if flag.startswith("-l") and flag != "-lm"]
    paths, log = run_listing([*compiler, *arguments, *["-Wl,-t"] * bool(libraries)], folder)
    linked = [line for line in log.splitlines() if any(f"/lib{name}." in line for name in libraries)]
    paths += filter(os.path.isfile, [*arguments, *(re.sub(r"\(.*\)$", "", line) for line in linked)])
    skipped = (_own_headers(tuple(compiler)), f"{folder}/")
    found = file_digests(path for path in paths if os.path.isabs(path) and not path.startswith(skipped))
    macros, reads = _recordings[-1]
    refuse_redefinitions([*compiler, *arguments], folder, found, macros)
    reads |= {**shadows(folder), **found}

"""Finds the source of a line of PTX, from its `.loc` directives."""

import bisect
import os
import re
from collections.abc import Callable
from typing import NamedTuple

_FILE = re.compile(r'^\s*\.file\s+(\d+)\s+"([^"]*)"', re.MULTILINE)
_LOC = re.compile(r"\s*\.loc\s+(\d+)\s+(\d+)(.*)")
_INLINED = re.compile(r"inlined_at\s+(\d+)\s+(\d+)|@\[\s*(\S+?):(\d+)")
_ASSEMBLY = re.compile(r"// begin inline asm.*?// end inline asm", re.DOTALL)
_FAULT = re.compile(r"PTX line (\d+)[,:] (.*)", re.DOTALL)


class Place(NamedTuple):
    """A line of a source file."""

    file: str
    line: int

    def __str__(self) -> str:
        relative = os.path.relpath(self.file)
        return f"{self.file if relative.startswith('..') else relative}:{self.line}"


class SourceLines:
    """`own` gives the path of a file that the PTX names, or None for a library's. `fallback` stands for no line."""

    def __init__(self, ptx: str, own: Callable[[str], str | None], fallback: Place | None = None) -> None:
        self._files = {number: own(path) for number, path in _FILE.findall(ptx)}
        self._by_name = {os.path.basename(path): own(path) for _, path in _FILE.findall(ptx)}
        self._fallback = [fallback] if fallback else []
        # Within inline assembly, LLVM counts on from the statement's line as if the assembly stood there in the source.
        ptx = _ASSEMBLY.sub(lambda match: "\n" * match[0].count("\n"), ptx)
        matches = ((number, _LOC.match(text)) for number, text in enumerate(ptx.split("\n"), 1))
        self._directives = [(number, match) for number, match in matches if match and match[2] != "0"]

    def places(self, ptx_line: int) -> list[Place]:
        """The line itself, and then each call that it was inlined into."""
        if not (at := bisect.bisect(self._directives, ptx_line, key=lambda each: each[0])):
            return self._fallback
        file, line, rest = self._directives[at - 1][1].groups()
        # LLVM's comment has the whole chain of calls, by the files' names alone.
        chain = [(self._files.get(file), line)]
        for number, its_line, name, named_line in _INLINED.findall(rest):
            chain.append((self._files.get(number) or self._by_name.get(os.path.basename(name)), its_line or named_line))
        return [Place(path, int(line)) for path, line in dict.fromkeys(chain) if path] or self._fallback

    def located(self, message: str) -> tuple[str, list[Place]]:
        """An emulator's message without its lines of PTX, and where it happened."""
        if not (match := _FAULT.search(message)) or not (places := self.places(int(match[1]))):
            return message, self._fallback
        return re.sub(
            r"on line (\d+)", lambda other: f"at {(self.places(int(other[1])) or places)[0]}", match[2]
        ), places

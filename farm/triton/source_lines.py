"""Finds the Python source of a line of Triton's PTX."""

import bisect
import linecache
import os
import re
from typing import NamedTuple

import triton

_FILE = re.compile(r'^\s*\.file\s+(\d+)\s+"(.*)"', re.MULTILINE)
_LOC = re.compile(r"\s*\.loc\s+(\d+)\s+(\d+)(.*)")
_INLINED = re.compile(r"inlined_at\s+(\d+)\s+(\d+)|@\[\s*(\S+?):(\d+)")


class Place(NamedTuple):
    """A line of Python."""

    file: str
    line: int

    def __str__(self) -> str:
        relative = os.path.relpath(self.file)
        return f"{self.file if relative.startswith('..') else relative}:{self.line}"

    @property
    def text(self) -> str:
        return linecache.getline(self.file, self.line).strip()


class SourceLines:
    """Reads the `.loc` directives. `definition` is the kernel's own line, which stands for any that has none."""

    def __init__(self, ptx: str, definition: Place) -> None:
        self._files, self._definition = dict(_FILE.findall(ptx)), definition
        matches = ((number, _LOC.match(text)) for number, text in enumerate(ptx.split("\n"), 1))
        self._directives = [(number, match) for number, match in matches if match and match[2] != "0"]

    def places(self, ptx_line: int) -> list[Place]:
        """The line itself, and then each call that it was inlined into. Triton's own library is left out."""
        if not (at := bisect.bisect(self._directives, ptx_line, key=lambda each: each[0])):
            return [self._definition]
        file, line, rest = self._directives[at - 1][1].groups()
        # LLVM's comment has the whole chain of calls, by the files' names alone.
        by_name = {os.path.basename(path): path for path in (*self._files.values(), self._definition.file)}
        chain = [Place(self._files.get(file, self._definition.file), int(line))]
        for number, its_line, name, named_line in _INLINED.findall(rest):
            path = self._files.get(number) or by_name.get(os.path.basename(name), name)
            chain.append(Place(path, int(its_line or named_line)))
        library = os.path.dirname(triton.__file__) + os.sep
        return [each for each in dict.fromkeys(chain) if not each.file.startswith(library)] or [self._definition]

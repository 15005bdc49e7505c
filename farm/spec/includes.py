"""Finds what a source includes, and which of that is a library too large to travel with each job."""

import hashlib
import os
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from farm.files.reading import locate
from farm.records.digest import digest

# An include folder is a library if the source reaches more than this in it.
LIBRARY_FILES, LIBRARY_BYTES = 300, 8 << 20

DIRECTIVE = rb"^[ \t]*\#[ \t]*include(?:_next)?[ \t]*(?:/\*.*?\*/[ \t]*)*"
_HEADER = rb"([\"<])([^\"<>\n]+)[\">]"
INCLUDE = re.compile(rb"(%s|__has_include(?:_next)?[ \t]*\([ \t]*)%s" % (DIRECTIVE, _HEADER), re.MULTILINE)
_ANY_INCLUDE = re.compile(rb"(include(?:_next)?[ \t(]*)" + _HEADER)  # in comments too, but many times as quick
_READ_BYTES = 64 << 20


@dataclass(frozen=True)
class _Scanned:
    size: int
    content: str
    included: Sequence[str]  # real paths


class Includes:
    """A compiler's search for headers, in the folders that the flags name."""

    def __init__(self) -> None:
        self.folders: list[Path] = []
        self._in_folders: dict[tuple[str, int], Path | None] = {}
        self._real: dict[Path, str] = {}
        self._staying: set[str] = set()

    def find(self, written: str, beside: Path | None, first: int = 0) -> Path | None:
        if beside and os.path.isfile(path := locate(beside, written)):
            return path
        if (written, first) not in self._in_folders:
            paths = (locate(folder, written) for folder in self.folders[first:])
            self._in_folders[written, first] = next(filter(os.path.isfile, paths), None)
        return self._in_folders[written, first]

    def target(self, include: re.Match[bytes], within: Path) -> Path | None:
        """The file that a match of `INCLUDE` in the file `within` names."""
        written = include[3].decode(errors="replace")
        if b"include_next" not in include[1]:
            return self.find(written, within.parent if include[2] == b'"' else None)
        own = next((at for at, folder in enumerate(self.folders) if within.is_relative_to(folder)), -1)
        return self.find(written, None, own + 1)

    def stays(self, path: Path) -> bool:
        return self._real_path(path) in self._staying

    def _real_path(self, path: Path) -> str:
        return self._real.get(path) or self._real.setdefault(path, os.path.realpath(path))

    def _scan(self, source: Path, code: str | None, others: Iterable[Path]) -> dict[str, _Scanned]:
        scanned: dict[str, _Scanned] = {}
        unread = [*others, source]
        while unread:
            if (real := self._real_path(path := unread.pop())) in scanned:
                continue
            text = code.encode() if code is not None and path == source else _start_of(path)
            found = [each for match in _ANY_INCLUDE.finditer(text) if (each := self.target(match, path))]
            scanned[real] = _Scanned(len(text), hashlib.sha256(text).hexdigest(), list(map(self._real_path, found)))
            unread += found
        return scanned

    def leave_libraries(self, source: Path, code: str | None, others: Iterable[Path]) -> tuple[list[str], str]:
        """Decides which files stay. Returns the folders that a compiler needs for those, and their contents' digest."""
        if not self.folders:
            return [], ""
        scanned = self._scan(source, code, others)
        folders = list(dict.fromkeys(map(self._real_path, self.folders)))
        innermost_first = sorted(folders, key=len, reverse=True)
        home = {path: next((each for each in innermost_first if path.startswith(each + "/")), "") for path in scanned}
        files, sizes = Counter(home.values()), Counter[str]()
        for path, its in scanned.items():
            sizes[home[path]] += its.size
        large = {each for each in folders if files[each] > LIBRARY_FILES or sizes[each] > LIBRARY_BYTES}
        inside = tuple(each + "/" for each in large)
        reached = {path for path in scanned if path.startswith(inside)} - {self._real_path(source)}
        while reached:
            self._staying |= reached
            reached = {each for path in reached for each in scanned[path].included} - self._staying
        needed = [each for each in folders if any(path.startswith(each + "/") for path in self._staying)]
        return needed, digest({path: scanned[path].content for path in self._staying})


def _start_of(path: Path) -> bytes:
    """Nothing, if it cannot be read: what bundles or compiles it says why."""
    try:
        if not path.is_file():
            return b""
        with path.open("rb") as file:
            return file.read(min(_READ_BYTES, os.fstat(file.fileno()).st_size))
    except OSError:
        return b""

"""Walks a JSON object whose one large member may be cut off, an entry at a time."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from farm.records.errors import FarmError

_SPACE = re.compile(r"\s*")
# What is left where a file ends within a token: the start of a number, a word, or an escape in a string.
_STUMP = re.compile(r"\s*[-+.\w\\]*\s*\Z")


class _CutError(Exception):
    pass


class Document:
    """A streaming reader of a JSON object, which tolerates a file that is cut off."""

    def __init__(self, path: Path, text: str) -> None:
        self.path, self._text, self._at = path, text, 0
        self._decoder = json.JSONDecoder()
        self._members = self._walk_members()
        self.head: dict[str, Any] = {}  # the members so far, but for the one that `entries` has walked
        self.repeated: set[str] = set()  # the keys that `head` has had more than once
        self.is_cut = False

    def members(self) -> Iterator[str]:
        """Their keys. A member that the caller does not walk with `entries` goes into `head`."""
        return self._members

    def entries(self) -> Iterator[tuple[str, Any]]:
        """Of the object or array at the latest key: each one's name, for messages, and its value. Then it reads on."""
        try:
            if self._peek() not in "{[":
                raise self._corrupt("an object or an array of results should be here")
            for number, key in enumerate(self._walk(), 1):
                yield repr(key[:80]) if key else f"number {number}", self._value()
        except _CutError:
            self.is_cut = True
        for _ in self._members:
            pass

    def _walk_members(self) -> Iterator[str]:
        try:
            for key in self._walk():
                at = self._at
                yield key
                if self.is_cut:
                    return
                if self._at == at:
                    self.repeated |= self.head.keys() & {key}
                    self.head[key] = self._value()
            if self._text[self._at :].strip():
                hint = "; it looks like JSON Lines, or like files that were joined" * (self._peek() == "{")
                raise self._corrupt(f"there is more after its end{hint}")
        except _CutError:
            self.is_cut = True

    def _walk(self) -> Iterator[str]:
        """Stops before each value of a container, with its key. A comma before the end is fine."""
        closing = "}" if self._peek() == "{" else "]"
        self._at += 1
        while self._peek() != closing:
            key = ""
            if closing == "}":
                if not isinstance(key := self._value(), str) or self._peek() != ":":
                    raise self._corrupt("a key and a colon should be here")
                self._at += 1
            yield key
            if self._peek() not in (",", closing):
                if _STUMP.match(self._text, self._at):
                    raise _CutError
                raise self._corrupt("a comma should be here")
            self._at += self._peek() == ","
        self._at += 1

    def _peek(self) -> str:
        self._at = _SPACE.match(self._text, self._at).end()  # type: ignore[union-attr]
        if self._at == len(self._text):
            raise _CutError
        return self._text[self._at]

    def _value(self) -> Any:
        self._peek()
        try:
            value, self._at = self._decoder.raw_decode(self._text, self._at)
        except json.JSONDecodeError as error:
            if error.msg.startswith("Unterminated string") or _STUMP.match(self._text, error.pos):
                raise _CutError from None
            self._at = error.pos
            raise self._corrupt(error.msg.removesuffix(" at").lower()) from None
        except (RecursionError, ValueError):
            raise self._corrupt("it is nested too deeply, or holds too long a number") from None
        return value

    def _corrupt(self, cause: str) -> FarmError:
        line, column = self._text.count("\n", 0, self._at) + 1, self._at - self._text.rfind("\n", 0, self._at)
        return FarmError(f"{self.path} is not valid JSON: line {line}, column {column}: {cause}")

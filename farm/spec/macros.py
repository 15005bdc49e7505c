"""Decides which of a spec's names reach its source as macros.

A macro `N` breaks `int N`, `template <int N>` and `job.N`, in the source and in the libraries that it includes. So a
name that the source declares is withheld. Only the compiler knows which declarations count, so a build that then misses
the name is made again with it.
"""

import dataclasses
import functools
import re
from collections.abc import Collection

from farm.records.candidate import Config, Value
from farm.records.job import Sources
from farm.spec.schema import KernelSpec
from farm.workers.building.macros import declares, without_comments

_CONSTANT = "FARM_VALUE_"  # before a parameter's name: the macro that a constant of that name is set to
_LITERAL = rb"(?:-?\.?\d[\w.']*(?:[-+]\d+[fF]?)?|true|false)"


def _constant(name: str) -> re.Pattern[bytes]:
    return re.compile(rb"(\bconst(?:expr)?\s[\w\s:]{0,80}?\b%s\s*=\s*)%s(?=\s*[;,])" % (name.encode(), _LITERAL))


class Macros:
    """The macros of one source. `used_elsewhere` are the parameters that the spec's own expressions use."""

    def __init__(self, spec: KernelSpec, sources: Sources, used_elsewhere: Collection[str], is_c: bool, is_cpp: bool):
        self._spec, self._sources, self._used_elsewhere = spec, sources, used_elsewhere
        self._is_c, self._is_cpp = is_c, is_cpp
        self._texts = [sources.main, *sources.files.values(), " ".join([*sources.flags, *spec.macro_texts]).encode()]
        self._code = functools.cache(without_comments)
        self.is_withheld = functools.cache(self._is_withheld)
        # A parameter that the source declares as a constant takes the place of that constant's value.
        self.constants = [
            name
            for name in spec.params
            if self.is_withheld(name) and any(map(_constant(spec.macro_prefix + name).search, self._holding(name)))
        ]

    def _holding(self, name: str) -> list[bytes]:
        macro = (self._spec.macro_prefix + name).encode()
        return [self._code(text) for text in self._texts if macro in text]

    def _is_withheld(self, name: str) -> bool:
        macro, codes = self._spec.macro_prefix + name, self._holding(name)
        tested = rb"(?m)^[ \t]*\#[ \t]*(?:(?:if|elif)(?:\\\n|.)*|(?:define|undef)[ \t]+)\b%s\b" % macro.encode()
        if not self._is_c or any(re.search(tested, code) for code in codes):
            return False
        if any(re.search(rb"\b%s\b" % macro.encode(), code) for code in codes):
            return any(declares(code, macro) for code in codes)
        # A parameter that nothing uses may be meant for a library's header.
        return self._is_cpp and (name not in self._spec.params or name in self._used_elsewhere)

    def sources(self) -> Sources:
        """With each constant that a parameter is named after set to a macro."""

        def opened(text: bytes) -> bytes:
            for name in self.constants:
                text = _constant(self._spec.macro_prefix + name).sub(rb"\g<1>" + (_CONSTANT + name).encode(), text)
            return text

        files = {
            name: text if name.endswith((".o", ".a")) else opened(text) for name, text in self._sources.files.items()
        }
        return dataclasses.replace(self._sources, main=opened(self._sources.main), files=files)

    def of(self, names: Config) -> tuple[dict[str, Value], dict[str, Value]]:
        """The macros that are defined for these values, and those that are withheld."""
        defined = {_CONSTANT + name: names[name] for name in self.constants if name in names}
        withheld: dict[str, Value] = {}
        for name, value in names.items():
            (withheld if self.is_withheld(name) else defined)[self._spec.macro_prefix + name] = value
        return defined, withheld

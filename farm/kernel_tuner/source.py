"""A config's source: the script's text, file or generator, under the macros that Kernel Tuner defines."""

import dataclasses
import functools
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from farm.files.reading import read_text
from farm.kernel_tuner.errors import ArgumentError
from farm.kernel_tuner.parameters import Params, evaluated, substituted
from farm.records.errors import blaming
from farm.records.job import Sources
from farm.records.kernel import Arg, Geometry
from farm.spec.sources import MAX_BYTES, gather
from farm.targets.c.toolchain import OWN_TIME, SCALAR_TYPES
from farm.workers.building.macros import without_comments

TIMED_ENTRY = "farm_timed_entry"

_TARGETS = {"cuda": "cuda", "cupy": "cuda", "nvcuda": "cuda", "pycuda": "cuda", "opencl": "opencl", "c": "c"}
_SUFFIXES = {"cuda": ".cu", "opencl": ".cl", "c": ".cpp"}
_COMPILERS = {"cuda": ("nvcc",), "opencl": (), "c": ("g++", "gcc", "c++")}
_THREADED = re.compile(rb"\bomp\b|\bomp_|\bpthread_create\b|\bstd::(j?thread|async|execution)\b|\btbb\b")


def _path(source: Any) -> Path | None:
    is_name = isinstance(source, str) and re.fullmatch(r"[^\n;{}]{1,4000}\.[\w+]+", source)
    return Path(source) if is_name or isinstance(source, os.PathLike) else None


class ScriptSource:
    """A script's `kernel_source`. `first` is any config, for a generator."""

    def __init__(
        self, source: Any, lang: str | None, compiler: str | None, flags: Sequence[str], defines: Any, first: Params
    ) -> None:
        self._main, *others = source if isinstance(source, list | tuple) and source else [source]
        self.flags, self._defines, self._folder = list(flags), defines, Path.cwd()
        if defines is not None and not (isinstance(defines, Mapping) and all(str(n).isidentifier() for n in defines)):
            raise ArgumentError("defines: it must be a dict whose keys are names of macros")
        for other in others:  # the first includes them
            if (path := _path(other)) is None or not path.is_file():
                raise ArgumentError(f"kernel_source: each entry after the first must name a file, not {other!r:.80}")
        if (path := _path(self._main)) is not None:
            with blaming("kernel_source"):
                self._main = read_text(path, MAX_BYTES)
        text = self.text(first)
        lang = lang or ("cuda" if "__global__" in text else "opencl" if "__kernel" in text else "c")
        if str(lang).lower() not in _TARGETS or (path and path.suffix.lower() in (".f", ".f90", ".jl")):
            raise ArgumentError(f"lang: the farm builds CUDA, OpenCL and C or C++, and not {path or lang}")
        self.target = _TARGETS[lang.lower()]
        if self.target == "c" and re.search(r"__global__|#\s*include\s*<(cuda|CL/)|#\s*pragma\s+acc\b", text):
            raise ArgumentError('lang: "C" is for the CPU, and this source drives a GPU; name the kernel itself')
        if compiler is not None and compiler not in _COMPILERS[self.target]:
            raise ArgumentError(f"compiler: the farm chooses it, and cannot use {compiler}; for C, set CXX instead")
        self.path = str((path or Path("kernel_source")).with_suffix(_SUFFIXES[self.target]))
        self._gathered = functools.lru_cache(maxsize=8)(self._gather)
        sources = self.gathered(first)
        self.code = b"\n".join(map(without_comments, (sources.main, *sources.files.values()))).decode(errors="replace")
        self.has_threads = self.target == "c" and bool(_THREADED.search(self.code.encode()))

    def text(self, params: Params) -> str:
        text = evaluated("kernel_source", self._main, params) if callable(self._main) else self._main
        if not isinstance(text, str):
            raise ArgumentError(f"kernel_source: it must be code, a file's name or a generator, not {text!r:.80}")
        return text

    def declaration(self, kernel_name: str) -> tuple[str, list[str]]:
        """The word before the function's name and its parameters, as far as they show without the preprocessor."""
        name = re.split(r"\W+", kernel_name.partition("<")[0].strip())[-1]
        found = re.search(rf"(\S*)\s+{name}\s*\(((?:[^(){{}};]|\([^()]*\))*)\)[\w\s]*\{{", self.code)
        return (found[1], re.split(r",(?![^<(]*[>)])", found[2])) if found else ("", [])

    def gathered(self, params: Params) -> Sources:
        """With what it includes, and no macros yet."""
        return self._gathered(self.text(params), tuple(each for each in params.values() if isinstance(each, str)))

    def at(self, params: Params, geometry: Geometry, block_names: Sequence[str]) -> Sources:
        sources, macros = self.gathered(params), self._defines
        if macros is None:
            macros = {f"grid_size_{axis}": size for axis, size in zip("xyz", geometry.grid, strict=True)}
            macros |= {**dict(zip(block_names, geometry.block, strict=True)), **params, "kernel_tuner": 1}
        lines, texts = [], {"": sources.main, **sources.files}
        for name, value in macros.items():
            value = evaluated("defines", value, params) if callable(value) else value
            value = substituted(value, params) if isinstance(value, str) else value
            text = str(int(value) if isinstance(value, bool) else value).replace("\n", "\\\n")
            if "loop_unroll_factor" not in name or self.target != "cuda":
                lines.append(f"#define {name} {text}\n")
                continue
            lines.append(f"constexpr int {name} = {text};\n")  # nvcc expands no macro in `#pragma unroll`
            if text == "0":
                pragma = re.compile(rb"#[ \t]*pragma[ \t]+unroll[ \t(]+%s\b[ \t)]*" % name.encode())
                texts = {file: pragma.sub(b"", content) for file, content in texts.items()}
        return dataclasses.replace(sources, main="".join(lines).encode() + texts.pop(""), files=texts)

    def _gather(self, text: str, macro_texts: tuple[str, ...]) -> Sources:
        with blaming("kernel_source or compiler_options"):
            return gather(self._folder, self.path, [*self.flags, "-I."], macro_texts, text)[0]


def timed_entry(function: str, args: Sequence[Arg]) -> bytes:
    """C++ that calls a function which returns its own time, and leaves that where the runner looks for it."""
    types = ["void *" if arg.is_buffer else SCALAR_TYPES[arg.dtype].replace("_Bool", "bool") for arg in args]
    types = [re.sub(r"^(u?int\d+)_t$", lambda match: f"__{match[1].upper()}_TYPE__", each) for each in types]
    names = [f"farm_{index}" for index in range(len(args))]
    parameters = ", ".join(map(" ".join, zip(types, names, strict=True)))
    # Through a volatile pointer, since the types are the arguments' and not the function's own.
    return (
        f'\nextern "C" {{ double {OWN_TIME}; void {TIMED_ENTRY}({parameters}) {{\n'
        f"    static auto *volatile farm_function = (float (*)({', '.join(types)}))(void (*)())&{function};\n"
        f"    {OWN_TIME} += farm_function({', '.join(names)});\n}} }}\n"
    ).encode()

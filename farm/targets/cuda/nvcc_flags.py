"""Reads flags that were written for nvcc."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from farm.records.measurement import CandidateError

_ARCH, _CODE, _GENCODE = ("-arch", "--gpu-architecture"), ("-code", "--gpu-code"), ("-gencode", "--generate-code")
_ARCHITECTURE = re.compile(r"(sm|compute)_(\d{2,3})([af]?)")


class Architecture(NamedTuple):
    """One architecture that nvcc's flags ask for."""

    is_real: bool  # machine code, and not PTX
    capability: int
    suffix: str  # "a" for that very architecture, "f" for its family

    @classmethod
    def parse(cls, name: str) -> "Architecture":
        if not (match := _ARCHITECTURE.fullmatch(name)):
            raise CandidateError("compile_error", f"flags: {name!r} is not an architecture such as sm_90 or compute_90")
        return cls(match[1] == "sm", int(match[2]), match[3])

    def __str__(self) -> str:
        return f"{'sm' if self.is_real else 'compute'}_{self.capability}{self.suffix}"

    def runs_on(self, capability: int) -> bool:
        if self.suffix == "a":
            return capability == self.capability
        same_major = capability // 10 == self.capability // 10
        return capability >= self.capability and (same_major or not (self.is_real or self.suffix))


@dataclass
class Flags:
    """nvcc's flags, sorted by the tool that takes them."""

    compiler: list[str] = field(default_factory=list)  # for CUDA C++
    ptxas: list[str] = field(default_factory=list)
    # What nvcc would put in its fat binary, each with the PTX that it is made from.
    codes: list[tuple[Architecture, Architecture]] = field(default_factory=list)

    def architectures(self, arch: str) -> tuple[str, str] | None:
        """What the driver would run on a device of `arch`: the architecture of the PTX, and of the machine code.

        None if the flags leave it open.
        """
        if not self.codes:
            return None
        capability = Architecture.parse(arch).capability
        if not (fitting := [each for each in self.codes if each[0].runs_on(capability)]):
            built = ", ".join(dict.fromkeys(str(code) for code, _ in self.codes))
            raise CandidateError("compile_error", f"flags: they build for {built}, and none of that runs on {arch}")
        code, virtual = max(fitting, key=lambda each: (each[0][:2], each[0].suffix == "a", each[0].suffix, each[1]))
        return str(virtual), str(code) if code.is_real else arch + "a" * bool(code.suffix)


def _codes(arch: str, code: str) -> list[tuple[Architecture, Architecture]]:
    if arch in ("native", "all", "all-major"):
        return []
    given = Architecture.parse(arch)
    virtual = given._replace(is_real=False)
    if names := re.findall(r"\w+", code):
        return [(Architecture.parse(name), virtual) for name in names]
    portable = virtual._replace(suffix="")
    return [(given, virtual), (virtual, virtual), *[(portable, portable)] * given.is_real]


def parse(flags: Sequence[str]) -> Flags:
    parsed, arch, code = Flags(), "", ""
    words: Iterator[str] = iter(flags)
    for word in words:
        option, _, value = word.partition("=")
        if option in ("-Xptxas", "--ptxas-options"):
            parsed.ptxas += (value or next(words, "")).split(",")
        elif option in ("-Xcompiler", "--compiler-options"):
            value = value or next(words, "")  # there is no host code
        elif option in ("-maxrregcount", "--maxrregcount"):
            parsed.ptxas.append(f"--maxrregcount={value or next(words, '')}")
        elif option in _ARCH:
            arch = value or next(words, "")
        elif option in _CODE:
            code += f",{value or next(words, '')}"
        elif option in _GENCODE:
            value = value or next(words, "")
            if not (pair := re.fullmatch(r"arch=(\w+),\s*code=(.+)", value)):
                raise CandidateError(
                    "compile_error", f"flags: -gencode takes arch=compute_90,code=sm_90, not {value!r}"
                )
            parsed.codes += _codes(pair[1], pair[2])
        elif not re.fullmatch(r"-O\d", word):  # to nvcc, too, this is about host code
            parsed.compiler.append("--use_fast_math" if word == "-ffast-math" else word)
            parsed.ptxas += ["--fmad=false"] if word in ("-fmad=false", "--fmad=false") else []
            parsed.ptxas += ["-lineinfo"] if word in ("-lineinfo", "--generate-line-info") else []
    if code and not arch:
        raise CandidateError("compile_error", "flags: -code needs an -arch, such as -arch=compute_90")
    parsed.codes += _codes(arch, code) if arch else []
    return parsed

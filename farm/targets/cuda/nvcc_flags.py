"""Reads flags that were written for nvcc."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from farm.records.measurement import CandidateError

_ARCH, _CODE, _GENCODE = ("-arch", "--gpu-architecture"), ("-code", "--gpu-code"), ("-gencode", "--generate-code")
# These have no bearing on device code. Warnings are never shown, so none may count as an error.
_IGNORED = re.compile(
    r"-O\d|-[Ll](?!ineinfo$|dir\b).+|-t\d+|-c|-g|-v|-M?MD|-MP|[^-].*\.[oa]|-(-generate-dependencies-with-compile|dlto)"
    r"|--?(compile|shared|debug|verbose|link|ptx|cubin|fatbin|keep|save-temps|res-usage|resource-usage|pthread|fPIC)"
)
_IGNORED_WITH_VALUE = re.compile(
    r"-(o|x|t|l|O|MF|MT|Xlinker|Xnvlink|Xfatbin|Xarchive)|--?(threads|cudart|cudadevrt|Werror|keep-dir|compress-mode)"
    r"|--(output-file|optimize|library|library-path|linker-options|nvlink-options|x)"
)
# NVRTC does not know these, and has no need of them.
_NVCC_ONLY = re.compile(
    r"--?(expt-relaxed-constexpr|(expt-)?extended-lambda|allow-unsupported-compiler|forward-unknown-[-\w]+|m64|W[-\w]+)"
)
_NVCC_ONLY_WITH_VALUE = re.compile(r"-(Xcompiler|Xcudafe|ccbin)|--(compiler-options|compiler-bindir)|--?default-stream")
_NVRTC_ONLY = ("-default-device", "--device-as-default-execution-space", "-device-int128", "--device-int128")
_SPELLINGS = {"-ffast-math": "--use_fast_math", "-dc": "-rdc=true", "--device-c": "-rdc=true"}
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

    nvrtc: list[str] = field(default_factory=list)
    nvcc: list[str] = field(default_factory=list)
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
        elif _NVCC_ONLY_WITH_VALUE.fullmatch(option):
            parsed.nvcc += [option, value or next(words, "")]
        elif _IGNORED_WITH_VALUE.fullmatch(option):
            value = value or next(words, "")
        elif _NVCC_ONLY.fullmatch(word):
            parsed.nvcc += [] if word.lstrip("-").startswith("W") else [word]
        elif option in ("-rdc", "--relocatable-device-code", "-std", "--std"):
            parsed.nvrtc.append(joined := f"{option}={value or next(words, '')}")
            parsed.nvcc.append(joined)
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
        elif not _IGNORED.fullmatch(word):
            word = _SPELLINGS.get(word, word)
            parsed.nvrtc.append(word)
            parsed.nvcc += [] if word in _NVRTC_ONLY else [word]
            parsed.ptxas += ["--fmad=false"] if word in ("-fmad=false", "--fmad=false") else []
            parsed.ptxas += ["-lineinfo"] if word in ("-lineinfo", "--generate-line-info") else []
    if code and not arch:
        raise CandidateError("compile_error", "flags: -code needs an -arch, such as -arch=compute_90")
    parsed.codes += _codes(arch, code) if arch else []
    return parsed

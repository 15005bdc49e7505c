"""Chooses between NVRTC, which is quick and takes device code alone, and nvcc, which takes whole files."""

import contextlib
import re
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from farm.records.digest import digest
from farm.records.job import BuildJob
from farm.records.measurement import CandidateError, WorkerError
from farm.targets.cuda import nvrtc, whole_file
from farm.targets.cuda.nvcc_flags import Flags
from farm.workers.building.macros import is_tested
from farm.workers.version import code_key
from ptxopt.file_cache import FileCache

_ERROR = re.compile(r"(?m)^(.*\(\d+\)): (?:catastrophic )?error.*")
# Errors that tell of what NVRTC lacks, and not of a fault in the source.
_BEYOND_NVRTC = re.compile(
    r"(?:could not|cannot) open source file|unrecognized option|JIT mode|\bhost (?:function|variable)|__host__"
    r'|"(?:cuda[A-Z]\w*|CU[a-z]\w*|cu[A-Z]\w*|std|FILE|stderr|stdout|fprintf|exit|abort|s?rand|atoi)"'
    r"|^/.*\(\d+\): error(?!: static assert)|kernel launch from|__global__ function call|__nv_name_map",
    re.MULTILINE,
)
_NVRTC, _NVCC = b"NVRTC", b"nvcc"


class Ptx(NamedTuple):
    """A candidate as PTX."""

    text: bytes
    names: list[str]  # in the text, of each launch's entry and then of each symbol
    compiler: str | None = None  # None for NVRTC, which the toolchain's name has in it


def with_nvrtc(job: BuildJob, files: Mapping[str, bytes], flags: Flags, virtual: str, folder: Path) -> Ptx:
    options = [f"--gpu-architecture={virtual}", "--device-as-default-execution-space", "-I.", *flags.nvrtc]
    wanted = [*(launch.function for launch in job.launches), *(f"&{arg.name}" for arg in job.args if arg.symbol)]
    names = list(dict.fromkeys(wanted))
    # Paths stay relative, so that the same source gives the same PTX in any folder.
    with contextlib.chdir(folder):
        text, lowered = nvrtc.compile_to_ptx(files[nvrtc.SOURCE], options, names)
    return Ptx(text, [lowered[names.index(name)] for name in wanted])


def _with_nvcc(job: BuildJob, files: Mapping[str, bytes], flags: Flags, virtual: str, folder: Path) -> Ptx:
    return Ptx(*whole_file.compile_to_ptx(job, files, [f"-arch={virtual}", *flags.nvcc], folder))


def _text_key(job: BuildJob, virtual: str) -> str:
    """Equal for configs that show a compiler the same lines, so that one that suits the first suits them all."""
    texts = [job.sources.main, *job.sources.files.values()]
    deciding = {
        name: value
        for name, value in job.macros.items()
        if isinstance(value, str) or any(is_tested(text, name) for text in texts)
    }
    kernels = [launch.function.partition("<")[0] for launch in job.launches]
    return digest(code_key(), job.toolchain, virtual, job.sources, deciding, kernels)


def _is_nvccs_clearer(of_nvrtc: str, of_nvcc: str) -> bool:
    """Each may object to what the other takes: nvcc, for one, to a device function with no `__device__`."""
    places, others = (set(_ERROR.findall(log)) for log in (of_nvcc, of_nvrtc))
    return bool(_BEYOND_NVRTC.search(of_nvrtc)) or (bool(places) and places < others)


def with_either(job: BuildJob, files: Mapping[str, bytes], flags: Flags, virtual: str, folder: Path) -> Ptx:
    """The node remembers which compiler a source needs, so that few of its configs pay for both."""
    cache, key, arguments = FileCache(), _text_key(job, virtual), (job, files, flags, virtual, folder)
    if (suited := cache.get(key)) == _NVCC:
        return _with_nvcc(*arguments)
    try:
        ptx = with_nvrtc(*arguments)
    except CandidateError as error:
        refusal = error
    else:
        if not suited:
            cache.put(key, _NVRTC)
        return ptx
    is_beyond = bool(_BEYOND_NVRTC.search(refusal.message))
    fault_key = digest(key, _ERROR.findall(refusal.message))
    if not is_beyond and (suited == _NVRTC or cache.get(fault_key)):
        raise refusal
    try:
        ptx = _with_nvcc(*arguments)
    except WorkerError:
        if is_beyond:
            raise
        raise refusal from None
    except CandidateError as error:
        if error.status == "timeout" or _is_nvccs_clearer(refusal.message, error.message):
            raise
        cache.put(fault_key, _NVRTC)
        raise refusal from None
    if not suited:
        cache.put(key, _NVCC)
    return ptx

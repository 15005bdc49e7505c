"""Runs nvcc's two steps for device code, the preprocessor and the compiler to PTX, each by itself."""

import functools
import os
import re
import shlex
import shutil
import subprocess
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from string import Template

from farm.records.digest import ON_PATH
from farm.records.measurement import CandidateError, WorkerError
from farm.targets.cuda import toolkit
from farm.targets.cuda.nvrtc import SOURCE
from farm.workers.building.dependencies import run_listing
from farm.workers.building.tool import run_tool

# What changes nvcc's work, beside its flags.
VARIABLES = ("NVCC_CCBIN", "NVCC_PREPEND_FLAGS", "NVCC_APPEND_FLAGS", "CPATH", "CPLUS_INCLUDE_PATH")

_PTX = "whole.ptx"
_HOST_REMEDY = "install a g++ that this nvcc supports, or name one in `flags` with -ccbin"
_HOST_FAULT = re.compile(
    r"unsupported (GNU|clang) version|cannot execute .cc1plus|Failed to preprocess host compiler|host compiler targets"
)
_MISSING = re.compile(r"fatal error: (?:(\S+): No such file or directory|'(\S+)' file not found)")
# By the start of a header's name.
_PACKAGES = {
    "cublas": "nvidia-cublas",
    "cudnn": "nvidia-cudnn-cu13",
    "cufft": "nvidia-cufft",
    "curand": "nvidia-curand",
    "cusolver": "nvidia-cusolver",
    "cusparse": "nvidia-cusparse",
    "cuda_profiler_api.h": "nvidia-cuda-profiler-api",
    "nccl.h": "nvidia-nccl-cu13",
    "nvtx3/": "nvidia-nvtx",
    "cutlass/": "nvidia-cutlass",
    "cute/": "nvidia-cutlass",
    **dict.fromkeys(("torch/", "ATen/", "c10/"), "a CUDA build of torch"),
}


def _missing_header(error: CandidateError) -> Exception:
    if not (missing := _MISSING.search(error.message)):
        return error
    header = missing[1] or missing[2]
    if package := next((its for start, its in _PACKAGES.items() if header.startswith(start)), None):
        return WorkerError(f"{header} was not found; install {package} with pip, or add its folder to `flags` with -I")
    return CandidateError("compile_error", f"{error.message}\nAdd the folder that has {header} to `flags`, with -I.")


@functools.cache
def _version_of(host: str) -> str:
    banner = subprocess.run([host, "--version"], capture_output=True, text=True).stdout.partition("\n")[0]
    return " ".join([Path(host).name, *re.findall(r"\d+\.\d+\.\d+", banner)[-1:]])


@dataclass(frozen=True)
class Steps:
    """The commands that `nvcc -ptx` would run in a folder."""

    folder: Path
    preprocessor: list[str]
    compiler: list[str]
    environment: Mapping[str, str]

    @property
    def name(self) -> str:
        return f"nvcc {toolkit.dotted(toolkit.nvcc().version)}, {_version_of(self.preprocessor[0])}"

    @property
    def programs(self) -> list[str]:
        host = self.preprocessor[0]
        hosts = [host if os.path.isabs(host) else ON_PATH + host, "${NVCC_CCBIN:-gcc}"]
        return [str(toolkit.nvcc().path), os.path.realpath(self.compiler[0]), *hosts]

    @property
    def preprocessed(self) -> Path:
        return self.folder / self.preprocessor[self.preprocessor.index("-o") + 1]

    def preprocess(self) -> list[str]:
        """Returns the headers from outside the folder that it has read."""
        try:
            paths, _ = run_listing(self.preprocessor, self.folder)
        except CandidateError as error:
            if fault := _HOST_FAULT.search(error.message):
                raise WorkerError(f"nvcc's host compiler does not work ({fault[0]}); {_HOST_REMEDY}") from None
            raise _missing_header(error) from None
        return sorted({path for path in paths if os.path.isabs(path) and not path.startswith(f"{self.folder}/")})

    def compile(self, timeout_s: float | None) -> str:
        """The PTX of the preprocessed text."""
        run_tool(self.compiler, self.folder, environment=self.environment, timeout_s=timeout_s)
        return (self.folder / _PTX).read_text(errors="replace")


def steps(options: Sequence[str], folder: Path) -> Steps:
    """Raises `WorkerError` if this node lacks a compiler."""
    command = [str(toolkit.nvcc().path), "--dryrun", "--keep", "-ptx", "-w", *options, SOURCE, "-o", _PTX]
    try:
        listing = run_tool(command, folder)
    except CandidateError as error:
        if _HOST_FAULT.search(error.message) or "No such file or directory" in error.message:
            cause = error.message.splitlines()[0]
            raise WorkerError(f"nvcc needs a host compiler ({cause}); {_HOST_REMEDY}") from None
        raise
    environment, commands = {}, []
    for line in re.findall(r"(?m)^#\$ (.*)", listing):
        if setting := re.fullmatch(r"(\w+)=(.*)", line):
            environment[setting[1]] = setting[2].strip()
        else:
            commands.append(shlex.split(line))
    preprocessor = next((each for each in commands if "-E" in each), None)
    compiler = next((each for each in commands if each[0].endswith("cicc")), None)
    if not (preprocessor and compiler):
        raise CandidateError("compile_error", f"flags: with them nvcc would make no PTX: {shlex.join(options)}")
    preprocessor += [f"-idirafter{each}" for each in toolkit.library_folders()]
    program = Template(compiler[0]).safe_substitute(environment)
    # The names of static things hold a hash of the source's path, and must be the same in any folder.
    words = [SOURCE if word == str(folder.resolve() / SOURCE) else word for word in compiler[1:]]
    return Steps(
        folder, preprocessor, [shutil.which(program, path=environment.get("PATH")) or program, *words], environment
    )

"""Metal Shading Language, checked by building it as C++ against a header of our own. Apple's compiler is not used."""

import functools
import shlex
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

from farm.records.digest import digest
from farm.records.errors import FarmError
from farm.records.job import Build, BuildJob, code_digest
from farm.records.measurement import CandidateError
from farm.targets.c import toolchain as c_toolchain
from farm.targets.metal.source import as_cpp, entry_of
from farm.workers.building import elf
from farm.workers.building.dependencies import run_compiler
from farm.workers.building.source import candidate_files, write_files, written_out
from farm.workers.building.tool import run_tool

SOURCE, CHECK = "kernel.metal", "check.so"

_OWN = Path(__file__).with_name("check")
# With these the object needs no C++ library.
_CPP = ("-x", "c++", "-std=c++17", "-fno-exceptions", "-fno-rtti", "-fno-threadsafe-statics", "-nostdinc")
_AS_ON_A_GPU = ("-fwrapv", "-fno-strict-aliasing", "-fsigned-char", "-fno-math-errno")


@functools.cache
def _runtime(compiler: tuple[str, ...]) -> bytes:
    with tempfile.TemporaryDirectory() as folder:
        # A shadow stack would not follow a jump from one fiber to another.
        flags = ["-O2", "-fPIC", "-fcf-protection=none", "-c", str(_OWN / "threadgroups.c"), "-o", "runtime.o"]
        run_tool([*compiler, *flags], Path(folder))
        return Path(folder, "runtime.o").read_bytes()


def check_object(
    source: str, kernels: Sequence[str], headers: Mapping[str, str] | None = None, flags: Sequence[str] = ()
) -> bytes:
    """An object file that runs these kernels of a Metal source on the CPU. It links with -lm and nothing more.

    For each it defines `int KERNEL_check(void **buffers, const unsigned grid[3], const unsigned block[3])`. There
    `buffers[n]` is `[[buffer(n)]]`, `grid` counts threadgroups, and the result is 0 or a fault of `threadgroups.c`. A
    source that does not build raises `CandidateError`.
    """
    texts = {**(headers or {}), SOURCE: source}
    entries = [entry_of("\n".join(texts.values()), kernel)[0] for kernel in dict.fromkeys(kernels)]
    files = {name: as_cpp(text) for name, text in texts.items()}
    files[SOURCE] = "\n".join([files[SOURCE], *entries, ""])
    own = {"metal_stdlib": (_OWN / "metal_stdlib.h").read_bytes(), "runtime.o": _runtime(c_toolchain.compiler())}
    with tempfile.TemporaryDirectory() as temporary:
        write_files({name: text.encode() for name, text in files.items()} | own, folder := Path(temporary))
        options = [*_CPP, *_AS_ON_A_GPU, "-O1", "-fPIC", "-pipe", "-w", "-I.", "-include", "metal_stdlib", *flags]
        run_compiler(c_toolchain.compiler(), [*options, "-c", SOURCE, "-o", "kernels.o"], folder)
        run_tool([*c_toolchain.compiler(), "-r", "-nostdlib", "kernels.o", "runtime.o", "-o", "check.o"], folder)
        return (folder / "check.o").read_bytes()


def linked(check: bytes) -> bytes:
    """A `check_object` as a shared library."""
    with tempfile.TemporaryDirectory() as temporary:
        write_files({"check.o": check}, folder := Path(temporary))
        run_tool([*c_toolchain.compiler(), "-shared", "-Wl,-z,defs,-Bsymbolic", "check.o", "-o", CHECK, "-lm"], folder)
        return (folder / CHECK).read_bytes()


def identify() -> str:
    try:
        check_object("kernel void nothing(device float *x) {}", ["nothing"])
    except CandidateError as error:
        raise FarmError(
            f"the Metal check needs C++, which {shlex.join(c_toolchain.compiler())} cannot build; "
            f"install g++, or set CC=clang:\n{error}"
        ) from None
    banner = subprocess.run([*c_toolchain.compiler(), "--version"], capture_output=True, text=True).stdout.partition(
        "\n"
    )[0]
    return f"{banner}, Metal check {digest([path.read_bytes() for path in sorted(_OWN.iterdir())])[:8]}"


def build(job: BuildJob, folder: Path) -> Build:
    job, launches, scratch = written_out(job, SOURCE)
    files = candidate_files(job, SOURCE)
    texts = {name: content.decode(errors="replace") for name, content in files.items()}
    for launch in launches:
        if (count := entry_of("\n".join(texts.values()), launch.function)[1]) != len(launch.arguments):
            raise CandidateError(
                "compile_error", f"{launch.function} takes {count} buffers, but there are {len(launch.arguments)} args"
            )
    functions = [launch.function for launch in launches]
    check = linked(check_object(texts.pop(SOURCE), functions, texts, job.sources.flags))
    apple = ["xcrun", "-sdk", "macosx", "metal", "-fno-fast-math", *job.sources.flags, SOURCE, "-o", "kernel.metallib"]
    return Build(
        target=job.target,
        files={**files, CHECK: check},
        command=shlex.join(apple),
        args=job.args,
        launches=launches,
        code=code_digest(elf.loaded_sections(check), launches, job.args),
        scratch=scratch,
    )

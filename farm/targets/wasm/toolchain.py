"""C for WebAssembly with SIMD128, by clang and lld. A module brings its own small C library, and imports nothing."""

import functools
import os
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

from farm.records.digest import digest
from farm.records.errors import FarmError
from farm.records.job import Build, BuildJob, code_digest
from farm.records.measurement import CandidateError
from farm.workers.building.dependencies import run_compiler
from farm.workers.building.source import candidate_files, write_files, written_out
from farm.workers.building.tool import run_tool

SOURCE, BINARY = "kernel.c", "kernel.wasm"

_REMEDY = "install clang and lld, or name a clang that has them in WASM_CC"
_LIBC, _SCALAR = "libc", "-mno-simd128"
_COMPILE = ("--target=wasm32", "-O3", "-msimd128", "-mnontrapping-fptoint", "-msign-ext", "-nostdlibinc", f"-I{_LIBC}")
# With the stack first, its overflow is a trap and not damage to the data.
_LINK = ("-nostdlib", "-Wl,--no-entry,--stack-first,-z,stack-size=1048576")


def compiler() -> tuple[str, ...]:
    command = tuple(shlex.split(os.environ.get("WASM_CC", ""))) or ("clang",)
    if shutil.which(command[0]) is None:
        raise FarmError(f"the compiler {command[0]!r} for wasm was not found; {_REMEDY}")
    return command


@functools.cache
def libc_files() -> Mapping[str, bytes]:
    return {f"{_LIBC}/{path.name}": path.read_bytes() for path in sorted(Path(__file__).with_name("libc").iterdir())}


@functools.cache
def _libc_object(command: tuple[str, ...]) -> bytes:
    with tempfile.TemporaryDirectory() as folder:
        write_files(libc_files(), Path(folder))
        run_tool(command, Path(folder))
        return Path(folder, "libc.o").read_bytes()


def build_module(
    folder: Path, sources: Sequence[str], exports: Sequence[str], flags: Sequence[str] = (), output: str = BINARY
) -> str:
    """Build `output` from C files in `folder`, and leave `libc_files` beside them. Returns the shell command for it.

    The module exports `memory`, `malloc` and `free` too. A source that does not build raises `CandidateError`.
    """
    # The library is built apart, since a flag such as -ffast-math would break it.
    scalar = [_SCALAR] * (_SCALAR in flags)
    first = (*compiler(), *_COMPILE, *scalar, "-fno-builtin", "-c", f"{_LIBC}/libc.c", "-o", "libc.o")
    exported = ",".join(f"--export={name}" for name in (*exports, "malloc", "free"))
    second = (*compiler(), *_COMPILE, *_LINK, f"-Wl,{exported}", *sources, "libc.o", "-o", output, *flags)
    write_files({**libc_files(), "libc.o": _libc_object(first)}, folder)
    try:
        run_compiler(compiler(), second[len(compiler()) :], folder)
    finally:
        (folder / "libc.o").unlink()
    if not (folder / output).exists():
        raise CandidateError("compile_error", "the compiler wrote no module; check the spec's `flags`")
    return f"{shlex.join(first)} && {shlex.join(second)}"


def identify() -> str:
    with tempfile.TemporaryDirectory() as folder:
        try:
            build_module(Path(folder), [], [])
        except CandidateError as error:
            raise FarmError(f"{shlex.join(compiler())} cannot build a wasm module; {_REMEDY}:\n{error}") from None
    banner = subprocess.run([*compiler(), "--version"], capture_output=True, text=True).stdout.partition("\n")[0]
    return ", ".join([banner, *compiler()[1:], f"libc {digest(libc_files())[:8]}"])


def build(job: BuildJob, folder: Path) -> Build:
    job, launches, _ = written_out(job, BINARY)
    files = candidate_files(job, SOURCE)
    write_files(files, folder)
    command = build_module(folder, [SOURCE], [job.entry], job.sources.flags)
    binary = (folder / BINARY).read_bytes()
    return Build(
        target=job.target,
        files={**files, **libc_files(), BINARY: binary},
        command=command,
        args=job.args,
        launches=launches,
        code=code_digest(binary, launches, job.args),
        resources={"code_bytes": len(binary)},
    )

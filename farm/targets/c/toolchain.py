"""C with gcc or clang, for the instruction set of the node that builds it."""

import functools
import os
import platform
import re
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path

from farm.records.candidate import Config
from farm.records.errors import FarmError
from farm.records.job import Build, BuildJob, code_digest
from farm.records.kernel import Arg, Launch
from farm.records.measurement import CandidateError
from farm.workers.building import elf
from farm.workers.building.dependencies import run_compiler
from farm.workers.building.source import candidate_files, defines, write_files
from farm.workers.building.tool import run_tool

SOURCE, BINARY, TIMER = "kernel.c", "kernel.so", "timer.so"

# -z defs makes a missing function a compile error, not a failure to load. -Bsymbolic keeps a function
# that shares its name with one in libc from being replaced by it.
_LINK = ("-shared", "-fPIC", "-Wl,-z,defs,-Bsymbolic,--as-needed")
_OPENMP = re.compile(rb"\bomp\b|\b_OPENMP\b")
_THREADS, _INNER = "farm_threads.c", "farm_inner_entry"
# With these the compiler links in a start file that changes the floating-point modes of whoever loads the library.
_SETS_FLOAT_MODES = re.compile(r"-(Ofast|ffast-math|funsafe-math-optimizations|ffp-model=\w+|mdaz-ftz|mpc\d+)")
_SEARCH_PATHS = ("CPATH", "C_INCLUDE_PATH", "LIBRARY_PATH")
SCALAR_TYPES = {
    "bool": "_Bool",
    **{f"{sign}int{bits}": f"{sign}int{bits}_t" for sign in ("", "u") for bits in (8, 16, 32, 64)},
    "float8_e4m3fn": "uint8_t",
    "float8_e5m2": "uint8_t",
    "float16": "_Float16",
    "bfloat16": "uint16_t",
    "float32": "float",
    "float64": "double",
    "complex64": "float _Complex",
    "complex128": "double _Complex",
}


@functools.cache
def compiler() -> tuple[str, ...]:
    """The command in CC, or else the first of gcc, clang and cc."""
    if chosen := shlex.split(os.environ.get("CC", "")):
        if shutil.which(chosen[0]) is None:
            raise FarmError(f"the C compiler {chosen[0]!r} that CC names was not found; install it or unset CC")
        return tuple(chosen)
    for name in ("gcc", "clang", "cc"):
        if shutil.which(name):
            return (name,)
    raise FarmError("no C compiler was found on PATH; install gcc or clang, or name one in CC")


def native_flag() -> str:
    return "-march=native" if platform.machine() == "x86_64" else "-mcpu=native"


def _optimise() -> list[str]:
    return ["-O3", native_flag(), "-pipe"]


def _try_build(text: str, *flags: str) -> str | None:
    """What the compiler says against a small library, or None if it builds."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, SOURCE).write_text(text)
        try:
            run_tool([*compiler(), native_flag(), *_LINK, *flags, SOURCE, "-o", BINARY], Path(folder))
        except CandidateError as error:
            return error.message
    return None


def identify() -> str:
    name = shlex.join(compiler())
    with_openmp = "#include <omp.h>\n#include <stdlib.h>\nint f(void) { return omp_get_max_threads(); }\n"
    lacks_openmp = _try_build(with_openmp, "-fopenmp")
    if lacks_openmp and (complaint := _try_build("#include <stdlib.h>\nint f(void) { return 0; }\n")):
        raise FarmError(f"the C compiler {name} cannot build a library; repair it or set CC:\n{complaint}")
    banner = subprocess.run([*compiler(), "--version"], capture_output=True, text=True).stdout
    parts = [banner.partition("\n")[0] or name, *compiler()[1:], " ".join(platform.libc_ver()).strip()]
    parts += ["without OpenMP"] if lacks_openmp else []
    parts += [f"{variable}={os.environ[variable]}" for variable in _SEARCH_PATHS if os.environ.get(variable)]
    return ", ".join(filter(None, parts))


def _fix_threads(job: BuildJob, threads: int, files: dict[str, bytes]) -> list[str]:
    """Rename the entry, and add a function of its name that sets the number of threads around it. Returns the flags."""
    name, texts = re.escape(job.entry.encode()), [each for each in files if not each.endswith((".o", ".a"))]
    pragma = rb"(?:\#\s*pragma|_Pragma)(?:\\\n|.)*"
    # A macro reaches a name that is pasted together, but it would also reach a clause such as `reduction`.
    if is_clause := any(re.search(rb"%s\b%s\b" % (pragma, name), files[each]) for each in texts):
        word = re.compile(rb"(%s|\#\s*(?:line|include).*)|\b%s\b" % (pragma, name))
        files |= {each: word.sub(lambda match: match[1] or _INNER.encode(), files[each]) for each in texts}
    names = [f"a{at}" for at in range(len(job.args))]
    macros: Config = {
        "FARM_THREADS": threads,
        "FARM_ENTRY": f'"{job.entry}"',
        "FARM_INNER": _INNER,
        "FARM_PARAMETERS": ", ".join(f"{_c_type(arg)} {name}" for arg, name in zip(job.args, names, strict=True)),
        "FARM_ARGUMENTS": ", ".join(names),
    }
    wrapper = Path(__file__).with_name("threads.c").read_bytes()
    files[_THREADS] = f"#undef {job.entry}\n".encode() + defines(macros) + wrapper
    return [_THREADS, *[f"-D{job.entry}={_INNER}"] * (not is_clause)]


def build(job: BuildJob, folder: Path) -> Build:
    threads = int(job.macros.get("FARM_THREADS", 1))
    if job.recipe:
        from farm.workers.building.generated import generate

        job, _ = generate(job, job.recipe)
    files, options = candidate_files(job, SOURCE), [*_optimise(), *_LINK]
    if any(_OPENMP.search(text) for text in files.values()) or any("openmp" in flag for flag in job.sources.flags):
        options += ["-fopenmp", *_fix_threads(job, threads, files)]
    if any(_SETS_FLOAT_MODES.fullmatch(flag) for flag in (*compiler(), *job.sources.flags)):
        # Of the other start files a library needs only a handle for `atexit`, and then it must never be unloaded.
        options += ["-nostartfiles", f"-Wl,--defsym=__dso_handle={job.entry},-z,nodelete"]
    write_files(files, folder)
    arguments = [*options, SOURCE, "-o", BINARY, *job.sources.flags, "-lm"]
    run_compiler(compiler(), arguments, folder)
    command = [*compiler(), *arguments]
    if not (folder / BINARY).exists():
        raise CandidateError("compile_error", "the compiler wrote no library; check the spec's `flags`")
    binary = (folder / BINARY).read_bytes()
    exported, is_linked_in = elf.exported_functions(binary), any(name.endswith((".o", ".a", ".s")) for name in files)
    if job.entry not in exported or (_THREADS in files and _INNER not in exported and not is_linked_in):
        raise CandidateError(
            "compile_error", f"the library exports no function {job.entry!r}; is it static, or misspelt?"
        )
    launches = (Launch(BINARY, job.entry, tuple(arg.name for arg in job.args)),)
    return Build(
        target=job.target,
        files={**files, BINARY: binary},
        command=shlex.join(command),
        args=job.args,
        launches=launches,
        code=code_digest(
            [elf.loaded_sections(binary), threads] if threads > 1 else elf.loaded_sections(binary), launches, job.args
        ),
        threads=threads,
        resources={"code_bytes": elf.code_bytes(binary)},
        support=support_for(job.args),
    )


def support_for(args: Sequence[Arg]) -> dict[str, bytes]:
    return {TIMER: _timer(tuple(map(_c_type, args)))}


def _c_type(arg: Arg) -> str:
    return "void *" if arg.is_buffer else SCALAR_TYPES[arg.dtype]


@functools.cache
def _timer(types: tuple[str, ...]) -> bytes:
    """The timing loop for one signature. A call through ctypes costs more than a short kernel."""
    arguments = ", ".join(f"*({name} *)slots[{index}]" for index, name in enumerate(types))
    with tempfile.TemporaryDirectory() as folder:
        source = str(Path(__file__).with_name("timer.c"))
        macros = [f"-DSIGNATURE={', '.join(types)}", f"-DARGUMENTS={arguments}"]
        run_tool([*compiler(), "-O1", native_flag(), *_LINK, *macros, source, "-o", TIMER], Path(folder))
        return Path(folder, TIMER).read_bytes()

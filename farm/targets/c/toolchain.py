"""C and C++ with gcc or clang, for the instruction set of the node that builds it."""

import functools
import os
import platform
import re
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from farm.records.candidate import Config
from farm.records.errors import FarmError
from farm.records.job import Build, BuildJob, code_digest
from farm.records.kernel import Arg, Launch
from farm.records.measurement import CandidateError
from farm.targets.c import entry, misfit
from farm.targets.c.cpp_compiler import c_object_flags, cpp_compiler, cpp_compiler_key, cpp_flags
from farm.workers.building import elf
from farm.workers.building.dependencies import record, run_compiler
from farm.workers.building.source import CPP_SUFFIXES, candidate_files, defines, write_files
from farm.workers.building.tool import run_tool

SOURCE, CPP_SOURCE, BINARY, TIMER = "kernel.c", "kernel.cpp", "kernel.so", "timer.so"

# -z defs makes a missing function a compile error, not a failure to load. -Bsymbolic keeps a function
# that shares its name with one in libc from being replaced by it.
_LINK = ("-shared", "-fPIC", "-Wl,-z,defs,-Bsymbolic,--as-needed")
_OPENMP = re.compile(rb"\bomp\b|\b_OPENMP\b")
_PRAGMA = rb"(?:\#\s*pragma|_Pragma)(?:\\\n|.)*"
_THREADS, _INNER = "farm_threads.c", "farm_inner_entry"
OWN_TIME = "farm_own_ms"  # a double, to which a function that times itself adds each call
_ENTRY, _LAUNCHES, _EXPORTS = "farm_entry", "farm_launches", "farm_exports.map"
# What the entry does not reach is dropped, and with it any need for symbols that the rest of a project defines.
_APART = ("-ffunction-sections", "-fdata-sections", "-fno-semantic-interposition")
_PRUNE = f"-Wl,--gc-sections,--version-script={_EXPORTS}"
_UNDEFINED = re.compile(r"undefined (reference|symbol)")
# With these the compiler links in a start file that changes the floating-point modes of whoever loads the library.
_SETS_FLOAT_MODES = re.compile(r"-(Ofast|ffast-math|funsafe-math-optimizations|ffp-model=\w+|mdaz-ftz|mpc\d+)")
_SEARCH_PATHS = ("CPATH", "C_INCLUDE_PATH", "LIBRARY_PATH")
_Step = tuple[Sequence[str], Sequence[str]]  # a compiler and its arguments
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


def _is_clause(name: str, texts: Iterable[bytes]) -> bool:
    """A macro can rename a function whose name is pasted together, but would also reach a clause like `reduction`."""
    return any(re.search(rb"%s\b%s\b" % (_PRAGMA, re.escape(name.encode())), text) for text in texts)


def _fix_threads(job: BuildJob, threads: int, files: dict[str, bytes]) -> list[str]:
    """Rename the entry, and add a function of its name that sets the number of threads around it. Returns the flags."""
    name, texts = re.escape(job.entry.encode()), [each for each in files if not each.endswith((".o", ".a"))]
    if is_clause := _is_clause(job.entry, [files[each] for each in texts]):
        word = re.compile(rb"(%s|\#\s*(?:line|include).*)|\b%s\b" % (_PRAGMA, name))
        files |= {each: word.sub(lambda match: match[1] or _INNER.encode(), files[each]) for each in texts}
    files[_THREADS] = _threads_wrapper(job, threads, job.entry, _INNER)
    return [_THREADS, *[f"-D{job.entry}={_INNER}"] * (not is_clause)]


def _threads_wrapper(job: BuildJob, threads: int, name: str, inner: str) -> bytes:
    names = [f"a{at}" for at in range(len(job.args))]
    macros: Config = {
        "FARM_THREADS": threads,
        "FARM_ENTRY": f'"{name}"',
        "FARM_INNER": inner,
        "FARM_PARAMETERS": ", ".join(f"{_c_type(arg)} {each}" for arg, each in zip(job.args, names, strict=True)),
        "FARM_ARGUMENTS": ", ".join(names),
    }
    return f"#undef {name}\n".encode() + defines(macros) + Path(__file__).with_name("threads.c").read_bytes()


def _uses_openmp(job: BuildJob, files: Mapping[str, bytes]) -> bool:
    return any(_OPENMP.search(text) for text in files.values()) or any("openmp" in flag for flag in job.sources.flags)


def _keeping_float_modes(words: Sequence[str], function: str) -> list[str]:
    """Of the other start files a library needs only a handle for `atexit`, and then it must never be unloaded."""
    is_needed = any(_SETS_FLOAT_MODES.fullmatch(word) for word in words)
    return ["-nostartfiles", f"-Wl,--defsym=__dso_handle={function},-z,nodelete"] * is_needed


@dataclass(frozen=True)
class _Library:
    files: Mapping[str, bytes]  # its sources
    command: str
    binary: bytes
    function: str  # which takes the args flat


def _run(steps: Sequence[_Step], files: Mapping[str, bytes], folder: Path) -> bytes:
    """Returns the library."""
    write_files(files, folder)
    for step in steps:
        run_compiler(*step, folder)
    if not (folder / BINARY).exists():
        raise CandidateError("compile_error", "the compiler wrote no library; check the spec's `flags`")
    return (folder / BINARY).read_bytes()


def _as_it_is(job: BuildJob, threads: int, folder: Path) -> _Library | None:
    """C whose entry takes the args flat. None if that is not exported, or if something lacks a symbol."""
    files, options = candidate_files(job, SOURCE), [*_optimise(), *_LINK]
    if _uses_openmp(job, files):
        options += ["-fopenmp", *_fix_threads(job, threads, files)]
    options += _keeping_float_modes([*compiler(), *job.sources.flags], job.entry)
    arguments = [*options, SOURCE, "-o", BINARY, *job.sources.flags, "-lm"]
    try:
        binary = _run([(compiler(), arguments)], files, folder)
    except CandidateError as error:
        if _UNDEFINED.search(error.message):
            return None
        raise
    exported, is_linked_in = elf.exported_functions(binary), any(name.endswith((".o", ".a", ".s")) for name in files)
    if job.entry not in exported or (_THREADS in files and _INNER not in exported and not is_linked_in):
        return None
    return _Library(files, shlex.join([*compiler(), *arguments]), binary, job.entry)


def _has_cpp(job: BuildJob) -> bool:
    return job.sources.is_cpp or any(each.endswith(CPP_SUFFIXES) for each in _inputs(job))


def _inputs(job: BuildJob) -> list[str]:
    return [flag for flag in job.sources.flags if flag in job.sources.files]


def _steps(job: BuildJob, compiled: Mapping[str, str], options: list[str], function: str) -> list[_Step]:
    """`compiled` has, for the main source and each other input, the file that the compiler is given."""
    own, flags = [each for name, each in compiled.items() if name not in job.sources.flags], job.sources.flags
    words, steps, linker = [*own, "-o", BINARY, *(compiled.get(flag, flag) for flag in flags)], [], compiler()
    if _has_cpp(job):
        # A C++ driver would take C for C++, so those files become objects first.
        in_c = [each for each in compiled.values() if each.endswith((".c", ".S", ".s"))]
        for_c = c_object_flags([flag for flag in flags if flag not in compiled])
        for name in in_c:
            steps.append((compiler(), [*options, "-fPIC", "-c", name, "-o", f"{name}.o", *for_c * (name != _THREADS)]))
        words = ["-std=gnu++17", *cpp_flags([f"{word}.o" if word in in_c else word for word in words])]
        linker = cpp_compiler(compiler())
        record(cpp_compiler_key(compiler()))
    link = [*_LINK, _PRUNE, *_keeping_float_modes([*linker, *flags], function)]
    return [*steps, (linker, [*options, *link, *words, "-lm"])]


def _wrapped(job: BuildJob, threads: int, folder: Path, renames: bool) -> _Library | None:
    """With a generated entry. If it `renames`, the OpenMP wrapper has the user's function's name; None if it cannot."""
    main = CPP_SOURCE if job.sources.is_cpp else SOURCE
    files, options = candidate_files(job, main), [*_optimise(), *_APART]
    uses_openmp, function = _uses_openmp(job, files), job.entry if renames else _ENTRY
    units = [main, *(each for each in _inputs(job) if each.endswith((".c", *CPP_SUFFIXES)))]
    prelude = f"#define {job.entry} {_INNER}" * renames
    written = entry.EntryWriter(job, SCALAR_TYPES).write(files, units, _LAUNCHES if uses_openmp else _ENTRY, prelude)
    compiled = {name: name for name in [main, *_inputs(job)]}
    compiled |= {unit: its for at, unit in enumerate(units) if (its := entry.unit_name(at, unit)) in written}
    files |= written
    if uses_openmp:
        files[_THREADS], compiled[_THREADS] = _threads_wrapper(job, threads, function, _LAUNCHES), _THREADS
        options.append("-fopenmp")
    # All else is local, or the statics of templates would be shared by all the builds that one process has loaded.
    # As patterns, since a linker may refuse a plain name that nothing defines.
    names = {_ENTRY, _INNER, entry.DIRECT_SYMBOL, *filter(entry.is_plain, (each.function for each in job.launches))}
    names.add(OWN_TIME)
    files[_EXPORTS] = f"{{ global: {' '.join(f'{n[:-1]}[{n[-1]}];' for n in sorted(names))} local: *; }};\n".encode()
    steps = _steps(job, compiled, options, function)
    try:
        binary = _run(steps, files, folder)
    except CandidateError as error:
        if renames and _INNER in error.message:
            return None
        raise misfit.explained(error, job) from None
    is_direct = all(each.content != b"\0" for each in elf.sections(binary) if each.name == entry.DIRECT)
    exported = elf.exported_functions(binary)
    if renames and not (is_direct and _INNER in exported):
        return None
    if function not in exported:
        raise CandidateError("compile_error", f"the library exports no function {function!r}; check the spec's `flags`")
    if not uses_openmp and is_direct and job.entry in exported and _may_keep_its_name(job):
        function = job.entry
    command = " && ".join(shlex.join([*program, *arguments]) for program, arguments in steps)
    return _Library(files, command, binary, function)


def _may_keep_its_name(job: BuildJob) -> bool:
    """Whether the user's function could serve as the entry, and a symbol of its name could be no other function."""
    texts = [job.sources.main, *(job.sources.files[name] for name in _inputs(job))]
    return entry.is_flat(job) and sum(job.entry.encode() in text for text in texts) <= 1


def _library(job: BuildJob, threads: int, folder: Path) -> _Library:
    if entry.is_flat(job) and not _has_cpp(job) and (library := _as_it_is(job, threads, folder)):
        return library
    texts = {**job.sources.files, "": job.sources.main}
    may_be_c = not job.sources.is_cpp or any(re.search(rb'extern\s*"C"', text) for text in texts.values())
    renames = may_be_c and _uses_openmp(job, texts) and _may_keep_its_name(job)
    renames = renames and not _is_clause(job.entry, texts.values())
    library = (_wrapped(job, threads, folder, True) if renames else None) or _wrapped(job, threads, folder, False)
    assert library is not None
    return library


def build(job: BuildJob, folder: Path) -> Build:
    threads = int(job.macros.get("FARM_THREADS", 1))
    if job.recipe:
        from farm.workers.building.generated import generate

        job, _ = generate(job, job.recipe)
    library = _library(job, threads, folder)
    launches = (Launch(BINARY, library.function, tuple(arg.name for arg in job.args)),)
    sections = elf.loaded_sections(library.binary)
    return Build(
        target=job.target,
        files={**library.files, BINARY: library.binary},
        command=library.command,
        args=job.args,
        launches=launches,
        code=code_digest([sections, threads] if threads > 1 else sections, launches, job.args),
        threads=threads,
        resources={"code_bytes": elf.code_bytes(library.binary)},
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

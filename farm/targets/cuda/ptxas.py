"""From PTX to a build: the step that the cuda and ptx targets share."""

import dataclasses
import re
import shlex
import struct
from collections.abc import Mapping, Sequence
from pathlib import Path

from farm.records.job import Build, BuildJob, code_digest
from farm.records.kernel import Launch
from farm.records.measurement import CandidateError, MisfitError
from farm.targets.cuda import nvcc_flags, toolkit
from farm.targets.cuda.rewrite import rewrite
from farm.targets.cuda.signature import fitted_launch
from farm.workers.building import elf
from farm.workers.building.tool import run_tool

PTX, CUBIN = "kernel.ptx", "kernel.cubin"

_SIZED_FORM, _REGISTER_BUDGET = 4, 0x1B  # in a .nv.info section
_RESOURCES = {
    "registers": r"Used (\d+) registers",
    "shared_bytes": r"(\d+) bytes smem",
    "stack_bytes": r"(\d+) bytes stack frame",
    "spill_store_bytes": r"(\d+) bytes spill stores",
    "spill_load_bytes": r"(\d+) bytes spill loads",
}
_SPECIFIC_TARGET = re.compile(rb"^[^/\n]*\.target\s+sm_\d+[af]\b", re.MULTILINE)


def identify() -> str:
    return f"ptxas {toolkit.dotted(toolkit.toolkit().ptxas.version)}"


def _resources(log: str, function: str) -> dict[str, int]:
    # The log has a part for each kernel of the module.
    part = log.partition(f"Compiling entry function '{function}'")[2].partition("Compiling entry function")[0]
    own = part[part.find(f"Function properties for {function}\n") :]
    return {name: int(found[1]) if (found := re.search(pattern, own)) else 0 for name, pattern in _RESOURCES.items()}


def _attributes(content: bytes) -> bytes:
    """A kernel's attributes without its register budget, which matters only through the code that came of it."""
    kept, at = b"", 0
    while at + 4 <= len(content):
        form, attribute, value = struct.unpack_from("<BBH", content, at)
        end = at + 4 + (value if form == _SIZED_FORM else 0)
        kept, at = kept + (b"" if attribute == _REGISTER_BUDGET else content[at:end]), end
    return kept


def machine_code(cubin: bytes) -> list[tuple[str, bytes | int]]:
    """What decides how a cubin runs: its code, its constants and variables, and the kernels' attributes."""
    wanted = (".text", ".nv.constant", ".nv.global", ".nv.shared", ".nv.local", ".nv.info", ".rel")
    return [
        (each.name, _attributes(each.content) if each.name.startswith(".nv.info") else each.content or each.size)
        for each in elf.sections(cubin)
        if each.name.startswith(wanted) and "debug" not in each.name
    ]


def _run_ptxas(job: BuildJob, folder: Path, ptx: bytes) -> tuple[bytes, list[str], str]:
    """The cubin, the arguments that made it, and the log."""
    (folder / PTX).write_bytes(ptx)
    flags = nvcc_flags.parse(job.sources.flags)
    chosen = flags.architectures(job.arch)
    arch = chosen[1] if chosen else job.arch + "a" * bool(_SPECIFIC_TARGET.search(ptx))
    arguments = [f"-arch={arch}", "-O3", *flags.ptxas, PTX, "-o", CUBIN]
    try:
        log = run_tool([str(toolkit.tool("ptxas")), "-v", *arguments], folder)
    except CandidateError as error:
        raise (MisfitError(error.status, error.message) if "too much shared data" in error.message else error) from None
    return (folder / CUBIN).read_bytes(), arguments, log


def assemble(
    job: BuildJob, folder: Path, ptx: bytes, launches: Sequence[Launch], sources: Mapping[str, bytes]
) -> Build:
    """With several kernels, the resources are the most that any takes, and `kernels` has each one's."""
    rewritten = rewrite(job, ptx, launches)
    cubin, arguments, log = _run_ptxas(job, folder, rewritten.ptx)
    support = {}
    if job.counts_cycles and rewritten.timed is not None:
        support = {PTX: rewritten.timed, CUBIN: _run_ptxas(job, folder, rewritten.timed)[0]}
    each = {launch.function: _resources(log, launch.function) for launch in launches}
    most = {name: max(its[name] for its in each.values()) for name in _RESOURCES}
    return Build(
        target=job.target,
        files={**sources, PTX: rewritten.ptx, CUBIN: cubin},
        command=shlex.join(["ptxas", *arguments]),
        args=job.args,
        launches=tuple(launches),
        code=code_digest(machine_code(cubin), launches, job.args),
        resources={**most, "kernels": each} if launches[1:] else most,
        features=rewritten.features,
        offered=rewritten.offered,
        support=support,
    )


def reassemble(job: BuildJob, base: Build, folder: Path) -> Build:
    """Apply the job's transforms to the PTX of `base`, which is the same config with none."""
    build = assemble(job, folder, base.files[PTX], base.launches, base.files)
    build = dataclasses.replace(build, scratch=base.scratch, symbols=base.symbols)
    return credited(build, base.resources.get("compiler"))


def credited(build: Build, compiler: str | None) -> Build:
    """With the compiler of its PTX among its resources, if the toolchain's name does not tell it."""
    return dataclasses.replace(build, resources={**build.resources, "compiler": compiler}) if compiler else build


def assemble_written(
    job: BuildJob, folder: Path, ptx: bytes, lowered: Mapping[str, str], sources: Mapping[str, bytes]
) -> Build:
    """A hand-written kernel. `lowered` has the name in the PTX of each entry and symbol, if that is another."""
    text, args = ptx.decode(errors="replace"), {arg.name: arg for arg in job.args}
    named = [
        dataclasses.replace(each, module=CUBIN, function=lowered.get(each.function, each.function))
        for each in job.launches
    ]
    try:
        launches = [
            fitted_launch(text, each, its.function, args) for each, its in zip(named, job.launches, strict=True)
        ]
    except CandidateError:
        _run_ptxas(job, folder, ptx)  # of broken PTX, it has more to say
        raise
    build = assemble(job, folder, ptx, launches, sources)
    if job.counts_cycles and not build.support:
        raise CandidateError("compile_error", 'its PTX cannot be parsed, so it cannot have the timer "cycles"')
    return dataclasses.replace(build, symbols={name: lowered.get(name, name) for name in args if args[name].symbol})

"""From PTX to a build: the step that the cuda and ptx targets share."""

import dataclasses
import re
import shlex
import struct
from collections.abc import Mapping, Sequence
from pathlib import Path

from farm.records.digest import digest
from farm.records.job import Build, BuildJob
from farm.records.kernel import Launch
from farm.records.measurement import CandidateError
from farm.targets.cuda import nvcc_flags, toolkit
from farm.targets.cuda.rewrite import rewrite
from farm.workers.building import elf
from farm.workers.building.tool import run_tool
from ptxopt.parser import kernel_signatures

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


def _check_signature(ptx: str, function: str, job: BuildJob) -> None:
    """The driver takes the arguments as bytes, and would launch with any."""
    try:
        signatures = kernel_signatures(ptx)
    except ValueError as error:
        raise CandidateError("compile_error", f"cannot read the parameters of {function}: {error}") from None
    if (declared := signatures.get(function)) is None:
        names = ", ".join(signatures) or "none"
        raise CandidateError("compile_error", f"there is no kernel {function!r}; the module has {names}")
    passed = [arg for arg in job.args if not arg.symbol]
    if len(declared) != len(passed):
        raise CandidateError(
            "launch_error", f"{job.entry} takes {len(declared)} arguments; `args` passes {len(passed)}"
        )
    for arg, parameter in zip(passed, declared, strict=True):
        kind, is_float = parameter.type or "b", not arg.is_buffer and "float" in arg.dtype
        if parameter.nbytes != (8 if arg.is_buffer else arg.nbytes) or (
            kind[0] != "b" and (kind[0] == "f") != is_float
        ):
            given = "a pointer" if arg.is_buffer else arg.dtype
            raise CandidateError("launch_error", f"{job.entry} takes {arg.name} as .{kind}; `args` passes {given}")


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
    log = run_tool([str(toolkit.tool("ptxas")), "-v", *arguments], folder)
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
        code=digest(machine_code(cubin), launches, [arg.value for arg in job.args]),
        resources={**most, "kernels": each} if launches[1:] else most,
        features=rewritten.features,
        offered=rewritten.offered,
        support=support,
    )


def reassemble(job: BuildJob, base: Build, folder: Path) -> Build:
    """Apply the job's transforms to the PTX of `base`, which is the same config with none."""
    build = assemble(job, folder, base.files[PTX], base.launches, base.files)
    return dataclasses.replace(build, scratch=base.scratch, symbols=base.symbols)


def assemble_one(
    job: BuildJob, folder: Path, ptx: bytes, function: str, symbols: Mapping[str, str], sources: Mapping[str, bytes]
) -> Build:
    """A hand-written kernel, which is launched once with the spec's arguments."""
    launch = Launch(CUBIN, function, tuple(arg.name for arg in job.args if not arg.symbol), job.geometry)
    build = assemble(job, folder, ptx, [launch], sources)
    _check_signature(build.files[PTX].decode(errors="replace"), function, job)
    if job.counts_cycles and not build.support:
        raise CandidateError("compile_error", 'its PTX cannot be parsed, so it cannot have the timer "cycles"')
    return dataclasses.replace(build, symbols=symbols)

"""CUDA C++ with NVRTC and ptxas. Neither needs a GPU."""

import contextlib
import dataclasses
from pathlib import Path

from farm.records.job import Build, BuildJob
from farm.records.measurement import CandidateError
from farm.targets.cuda import nvcc_flags, nvrtc, ptxas, toolkit
from farm.targets.cuda.nvrtc import SOURCE
from farm.workers.building.source import candidate_files, write_files

_FIRST_WITH_VARIANTS = 90


def identify() -> str:
    nvrtc.library()
    return f"NVRTC {toolkit.dotted(toolkit.nvrtc().version)}, {ptxas.identify()}"


def build(job: BuildJob, folder: Path) -> Build:
    if job.base:
        return ptxas.reassemble(job, job.base, folder)
    source = None
    if job.recipe:
        from farm.workers.building.generated import generate, launches_of

        job, source = generate(job, job.recipe)
    files = candidate_files(job, SOURCE)
    write_files(files, folder)
    entries = list(dict.fromkeys(launch.function for launch in job.launches))
    symbols = [arg.name for arg in job.args if arg.symbol]
    flags = nvcc_flags.parse(job.sources.flags)
    chosen = flags.architectures(job.arch)
    is_specific = not chosen and int(job.arch.removeprefix("sm_")) >= _FIRST_WITH_VARIANTS
    virtual = chosen[0] if chosen else job.arch.replace("sm_", "compute_") + "a" * is_specific
    options = [f"--gpu-architecture={virtual}", "--device-as-default-execution-space", "-I.", *flags.compiler]
    # Paths stay relative, so that the same source gives the same PTX in any folder.
    with contextlib.chdir(folder):
        names = [] if source else [*entries, *(f"&{symbol}" for symbol in symbols)]
        ptx, lowered = nvrtc.compile_to_ptx(files[SOURCE], options, names)

    def assemble(ptx: bytes) -> Build:
        if source is None:
            return ptxas.assemble_written(
                job, folder, ptx, dict(zip([*entries, *symbols], lowered, strict=True)), files
            )
        built = ptxas.assemble(job, folder, ptx, launches_of(source, ptxas.CUBIN), files)
        return dataclasses.replace(built, scratch=source.scratch)

    if is_specific:
        # PTX for the `a` variant runs on no later GPU, so a kernel gets it only if ptxas finds that it needs it.
        with contextlib.suppress(CandidateError):
            return assemble(ptx.replace(f".target {job.arch}a".encode(), f".target {job.arch}".encode(), 1))
    return assemble(ptx)

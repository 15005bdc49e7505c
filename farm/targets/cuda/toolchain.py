"""CUDA C++ with NVRTC or nvcc, and ptxas. None needs a GPU."""

import contextlib
import dataclasses
from pathlib import Path

from farm.records.job import Build, BuildJob
from farm.records.measurement import CandidateError
from farm.targets.cuda import compilers, nvcc_flags, nvrtc, ptxas, toolkit
from farm.targets.cuda.extraction import extracted
from farm.targets.cuda.nvrtc import SOURCE
from farm.workers.building.source import candidate_files, write_files

_FIRST_WITH_VARIANTS = 90
_SMALL_MODULE_BYTES = 100_000


def identify() -> str:
    """nvcc is not in it, since few kernels depend on that. Their builds list it among the files that they read."""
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
    flags = nvcc_flags.parse(job.sources.flags)
    chosen = flags.architectures(job.arch)
    is_specific = not chosen and int(job.arch.removeprefix("sm_")) >= _FIRST_WITH_VARIANTS
    virtual = chosen[0] if chosen else job.arch.replace("sm_", "compute_") + "a" * is_specific
    if source:  # its kernels have plain names, and its entry is a host function
        ptx = compilers.with_nvrtc(dataclasses.replace(job, launches=()), files, flags, virtual, folder)
    else:
        ptx = compilers.with_either(job, files, flags, virtual, folder)

    def assemble(text: bytes) -> Build:
        if source is None:
            wanted = [*(launch.function for launch in job.launches), *(arg.name for arg in job.args if arg.symbol)]
            built = ptxas.assemble_written(job, folder, text, dict(zip(wanted, ptx.names, strict=True)), files)
            return ptxas.credited(built, ptx.compiler)
        built = ptxas.assemble(job, folder, text, launches_of(source, ptxas.CUBIN), files)
        return dataclasses.replace(built, scratch=source.scratch)

    def for_device(text: bytes) -> Build:
        if is_specific:
            # PTX for the `a` variant runs on no later GPU, so a kernel gets it only if ptxas finds that it needs it.
            with contextlib.suppress(CandidateError):
                return assemble(text.replace(f".target {job.arch}a".encode(), f".target {job.arch}".encode(), 1))
        return assemble(text)

    if source or ptx.compiler or ptx.text.count(b".entry ") <= len({launch.function for launch in job.launches}):
        return for_device(ptx.text)
    # A small module stays whole, so that its machine code is that of the results in the store.
    if len(ptx.text) < _SMALL_MODULE_BYTES:
        with contextlib.suppress(CandidateError):
            if (whole := for_device(ptx.text)).features:
                return whole
    return for_device(extracted(ptx.text.decode(errors="replace"), ptx.names).encode())

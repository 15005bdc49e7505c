"""OpenCL C, which only the device's own driver can build."""

import os
from pathlib import Path

from farm.records.job import Build, BuildJob, code_digest
from farm.records.measurement import CandidateError
from farm.targets.opencl import platforms
from farm.targets.opencl.platforms import BINARY, OPTIONS, SOURCE
from farm.workers.building.source import candidate_files, written_out


def identify() -> str:
    """The compiler is a part of the driver, whose version the device carries."""
    platforms.api()
    return "the device's driver"


def _ask_pocl_for(blocks: set[tuple[int, int, int]], is_small: bool) -> None:
    """PoCL makes machine code for each size of work-group, at its first launch unless it is told the size before.

    It would make each size that it is told for every kernel, so it is told only a size that all have.
    """
    os.environ.pop("POCL_BINARY_SPECIALIZE_WG", None)
    if len(blocks) == 1:
        os.environ["POCL_BINARY_SPECIALIZE_WG"] = "-".join([*map(str, *blocks), "goffs0", *["smallgrid"] * is_small])


def build(job: BuildJob, folder: Path) -> Build:
    job, launches, scratch = written_out(job, SOURCE)
    if pointers := [arg.name for arg in job.args if "." in arg.name and (arg.is_buffer or arg.is_null)]:
        raise CandidateError("launch_error", f"OpenCL takes no pointer within a struct, as {pointers[0]} is")
    files = {**candidate_files(job, SOURCE), OPTIONS: " ".join(job.sources.flags).encode()}
    program = platforms.program_from_source(platforms.context_of(job.device), files)
    names = program.get_info(platforms.api().program_info.KERNEL_NAMES).split(";")
    if missing := [launch.function for launch in launches if launch.function not in names]:
        raise CandidateError("compile_error", f"the source has no kernel {missing[0]!r}; is it misspelt?")
    geometries = [launch.geometry for launch in launches if launch.geometry]
    widest = max(size for each in geometries for size in platforms.global_size(each))
    _ask_pocl_for({each.block for each in geometries}, widest < 65535)
    return Build(
        target=job.target,
        files=files,
        command="",
        args=job.args,
        launches=launches,
        code=code_digest(files, launches, job.args),
        scratch=scratch,
        support={BINARY: bytes(program.get_info(platforms.api().program_info.BINARIES)[0])},
    )

"""The source files of one candidate."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path

from farm.records.candidate import Config
from farm.records.job import BuildJob
from farm.records.kernel import Launch
from farm.workers.building.macros import definition, overridden

CPP_SUFFIXES = (".cpp", ".cc", ".cxx", ".c++", ".C")


def defines(macros: Config) -> bytes:
    return b"".join(definition(name, value) + b"\n" for name, value in sorted(macros.items()))


def candidate_files(job: BuildJob, main_name: str) -> dict[str, bytes]:
    """The job's sources with its macros written into each that is compiled: what is built is what is exported."""
    files = {**job.sources.files, main_name: job.sources.main}
    files = {
        name: text if name.endswith((".o", ".a")) else overridden(text, job.macros) for name, text in files.items()
    }
    compiled = {main_name, *(flag for flag in job.sources.flags if flag.endswith((".c", ".S", *CPP_SUFFIXES)))}
    return {name: defines(job.macros) + text if name in compiled else text for name, text in files.items()}


def written_out(job: BuildJob, module: str) -> tuple[BuildJob, tuple[Launch, ...], Mapping[str, int]]:
    """The job with its source in it, generated if need be, and its launches of `module` and their scratch buffers."""
    own = tuple(dataclasses.replace(launch, module=module) for launch in job.launches)
    if job.recipe is None:
        return job, own, {}
    from farm.workers.building.generated import generate, launches_of

    job, source = generate(job, job.recipe)
    return job, launches_of(source, module) or (dataclasses.replace(own[0], function=job.entry),), source.scratch


def write_files(files: Mapping[str, bytes], folder: Path) -> None:
    for name, content in files.items():
        path = folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)

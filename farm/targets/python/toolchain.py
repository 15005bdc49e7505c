"""Binds a config to the function. Whatever the function compiles, it compiles in its first call."""

import dataclasses
from pathlib import Path

from farm.records.job import Build, BuildJob, code_digest
from farm.records.kernel import Launch
from farm.targets.python.function import DESCRIPTION, Description, python_version


def identify() -> str:
    return f"Python {python_version()}"


def build(job: BuildJob, folder: Path) -> Build:
    config = dict(job.macros)
    threads = int(config.pop("FARM_THREADS"))
    description = dataclasses.replace(Description.of(job.sources.files), config=config)
    files = {**job.sources.files, DESCRIPTION: description.dumps()}
    launches = (Launch(description.module, description.entry, tuple(arg.name for arg in job.args)),)
    code = code_digest([description.key, description.arrays, config, threads], launches, job.args)
    return Build(job.target, files, "", job.args, launches, code, threads=threads)

"""The source files of one candidate."""

from collections.abc import Mapping
from pathlib import Path

from records.job import BuildJob


def candidate_files(job: BuildJob, main_name: str) -> dict[str, bytes]:
    """The job's sources with its macros written into the main file: what is built is what is exported."""
    defines = "".join(
        f"#define {name} {int(value) if isinstance(value, bool) else value}\n"
        for name, value in sorted(job.macros.items())
    )
    return {**job.sources.files, main_name: defines.encode() + job.sources.main}


def write_files(files: Mapping[str, bytes], folder: Path) -> None:
    for name, content in files.items():
        path = folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)

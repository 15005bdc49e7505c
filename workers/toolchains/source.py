"""The source files of one candidate."""

from collections.abc import Mapping
from pathlib import Path

from records.job import BuildJob


def candidate_files(job: BuildJob, main_name: str) -> dict[str, bytes]:
    """The job's sources with its macros written into each that is compiled: what is built is what is exported."""
    defines = "".join(
        f"#define {name} {int(value) if isinstance(value, bool) else value}\n"
        for name, value in sorted(job.macros.items())
    )
    files = {**job.sources.files, main_name: job.sources.main}
    compiled = {main_name, *(flag for flag in job.sources.flags if flag.endswith((".c", ".S")))}
    return {name: defines.encode() + text if name in compiled else text for name, text in files.items()}


def write_files(files: Mapping[str, bytes], folder: Path) -> None:
    for name, content in files.items():
        path = folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)

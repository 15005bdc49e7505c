"""The source files of one candidate."""

from collections.abc import Mapping
from pathlib import Path

from records.candidate import Config
from records.job import BuildJob


def defines(macros: Config) -> bytes:
    lines = (
        f"#define {name} {int(value) if isinstance(value, bool) else value}\n" for name, value in sorted(macros.items())
    )
    return "".join(lines).encode()


def candidate_files(job: BuildJob, main_name: str) -> dict[str, bytes]:
    """The job's sources with its macros written into each that is compiled: what is built is what is exported."""
    files = {**job.sources.files, main_name: job.sources.main}
    compiled = {main_name, *(flag for flag in job.sources.flags if flag.endswith((".c", ".S")))}
    return {name: defines(job.macros) + text if name in compiled else text for name, text in files.items()}


def write_files(files: Mapping[str, bytes], folder: Path) -> None:
    for name, content in files.items():
        path = folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)

"""Toolchains turn a build job into a build. Each is a module with the two functions of `Toolchain`."""

from pathlib import Path
from typing import Protocol

from farm.records.job import Build, BuildJob


class Toolchain(Protocol):
    def identify(self) -> str:
        """Name the tools and their versions. Raise `FarmError`, with the remedy, if they are missing."""

    def build(self, job: BuildJob, folder: Path) -> Build:
        """Build in the empty `folder`. Raise `CandidateError` for a fault of the candidate's own."""

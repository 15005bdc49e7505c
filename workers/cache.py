"""A node's builds, kept by the content of the job that made them."""

import contextlib
import dataclasses
import hashlib
import os
import pickle
import uuid
from pathlib import Path

from farm.records.digest import digest, file_digests
from farm.records.job import Build, BuildJob
from farm.workers.version import code_key

LIMIT_BYTES = 2 << 30
_CHECKSUM_BYTES = 32


def default_folder() -> Path:
    if chosen := os.environ.get("FARM_CACHE"):
        return Path(chosen).expanduser().absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "kernelfarm"


class BuildCache:
    """A cache that is damaged, full or read-only only costs time: every fault in it reads as a miss."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder / "builds"

    def _path(self, job: BuildJob) -> Path:
        return self._folder / digest(code_key(), dataclasses.replace(job, timeout_s=0, base=None))

    def get(self, job: BuildJob) -> Build | None:
        path = self._path(job)
        try:
            with path.open("rb") as file:
                if os.fstat(file.fileno()).st_uid != os.getuid():
                    return None  # a build is code that we would run
                checksum, body = file.read(_CHECKSUM_BYTES), file.read()
            os.utime(path)
        except OSError:
            return None
        build: Build | None = pickle.loads(body) if hashlib.sha256(body).digest() == checksum else None
        return build if build and file_digests(build.reads) == build.reads else None

    def put(self, job: BuildJob, build: Build) -> None:
        body = pickle.dumps(build)
        partial = self._folder / f"{uuid.uuid4().hex}.partial"
        try:
            self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            partial.write_bytes(hashlib.sha256(body).digest() + body)
            partial.replace(self._path(job))
        except OSError:
            with contextlib.suppress(OSError):
                partial.unlink()

    def prune(self, limit_bytes: int = LIMIT_BYTES) -> None:
        """Remove the builds that were used longest ago, until the rest fit."""
        with contextlib.suppress(OSError):
            entries = [(entry.stat(), entry.path) for entry in os.scandir(self._folder)]
            for status, path in sorted(entries, key=lambda entry: -entry[0].st_mtime):
                limit_bytes -= status.st_size
                if limit_bytes < 0:
                    os.unlink(path)

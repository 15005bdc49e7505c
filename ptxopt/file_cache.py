"""The build cache on disk. It is here, in the lowest package that needs it, for the emulator and the farm alike."""

import contextlib
import fcntl
import hashlib
import os
import uuid
from collections.abc import Iterator
from pathlib import Path

LIMIT_BYTES = 2 << 30
_CHECKSUM_BYTES = 32


def default_folder() -> Path:
    if chosen := os.environ.get("FARM_CACHE"):
        return Path(chosen).expanduser().absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "kernelfarm"


class FileCache:
    """Bytes by key. A cache that is damaged, full or read-only only costs time: every fault in it reads as a miss."""

    def __init__(self, folder: Path | None = None) -> None:
        self._folder = (folder or default_folder()) / "builds"

    def get(self, key: str) -> bytes | None:
        try:
            with (self._folder / key).open("rb") as file:
                if os.fstat(file.fileno()).st_uid != os.getuid():
                    return None  # a build is code that we would run
                checksum, body = file.read(_CHECKSUM_BYTES), file.read()
            os.utime(self._folder / key)
        except OSError:
            return None
        return body if hashlib.sha256(body).digest() == checksum else None

    def put(self, key: str, body: bytes) -> None:
        partial = self._folder / f"{uuid.uuid4().hex}.partial"
        try:
            self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            partial.write_bytes(hashlib.sha256(body).digest() + body)
            partial.replace(self._folder / key)
        except OSError:
            with contextlib.suppress(OSError):
                partial.unlink()

    @contextlib.contextmanager
    def making(self, key: str) -> Iterator[None]:
        """Wait until no other process is making this entry, and keep the others waiting."""
        with contextlib.ExitStack() as stack:
            with contextlib.suppress(OSError):
                self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
                fcntl.flock(stack.enter_context((self._folder / f"{key}.lock").open("w")), fcntl.LOCK_EX)
            yield

    def prune(self, limit_bytes: int = LIMIT_BYTES) -> None:
        """Remove the builds that were used longest ago, until the rest fit."""
        with contextlib.suppress(OSError):
            entries = [(entry.stat(), entry.path) for entry in os.scandir(self._folder)]
            for status, path in sorted(entries, key=lambda entry: -entry[0].st_mtime):
                limit_bytes -= status.st_size
                if limit_bytes < 0:
                    os.unlink(path)

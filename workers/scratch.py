"""Temporary folders that the next farm removes if `kill -9` kept their owner from doing so."""

import contextlib
import fcntl
import os
import shutil
import tempfile
from pathlib import Path

_PREFIX = "kernelfarm."
_MARK = "owner.lock"


def _remove_abandoned(parent: Path) -> None:
    for mark in parent.glob(f"{_PREFIX}*/{_MARK}"):
        with contextlib.suppress(OSError):
            if mark.parent.lstat().st_uid == os.getuid():
                with mark.open() as file:
                    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    shutil.rmtree(mark.parent)


class Scratch:
    """A temporary folder that is removed even after `kill -9`, by the next farm."""

    def __init__(self) -> None:
        parent = Path(tempfile.gettempdir())
        _remove_abandoned(parent)
        self.path = Path(tempfile.mkdtemp(prefix=_PREFIX, dir=parent))
        # Locked before it gets its name, so that no other farm can see it unlocked.
        self._mark = (self.path / "new").open("w")
        fcntl.flock(self._mark, fcntl.LOCK_EX)
        (self.path / "new").rename(self.path / _MARK)

    def close(self) -> None:
        shutil.rmtree(self.path, ignore_errors=True)
        self._mark.close()

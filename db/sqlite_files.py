"""What an SQLite store's place allows: a write-ahead log, and reading without writing."""

import contextlib
import os
import re
import shutil
import stat
from pathlib import Path

MOUNTS = Path("/proc/self/mounts")
# A write-ahead log needs memory that all its users share, so they must be on one machine.
_LOCAL = "bcachefs btrfs ecryptfs exfat ext2 ext3 ext4 f2fs jfs ntfs3 overlay ramfs rootfs tmpfs vfat xfs zfs".split()


def is_local(path: Path) -> bool:
    """Whether its file system is one that no other machine can have mounted."""
    real, longest, kind = path.resolve(), 0, ""
    for line in os.fsdecode(MOUNTS.read_bytes()).splitlines():
        _, escaped, its_kind, *_ = line.split()
        point = re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), escaped)
        if real.is_relative_to(point) and len(point) >= longest:
            longest, kind = len(point), its_kind
    return kind in _LOCAL


def is_writable(path: Path) -> bool:
    return os.access(path, os.W_OK) and os.access(path.resolve().parent, os.W_OK)


def _beside(path: Path, suffix: str) -> Path:
    return Path(f"{path.resolve()}{suffix}")


def read_only_options(path: Path) -> dict[str, str] | None:
    """For a URI that reads the store and creates nothing. None if only a copy can be read."""
    with path.open("rb") as file:
        has_log = file.read(19)[18:] == b"\x02"
    if not has_log:
        return {"mode": "ro"}
    if not _beside(path, "-wal").exists():
        return {"immutable": "1"}  # nobody has it open, and SQLite would make a log just to read it
    return {"mode": "ro"} if _beside(path, "-shm").exists() else None


def copy(path: Path, folder: Path) -> Path:
    for suffix in ("", "-wal", "-journal"):
        if _beside(path, suffix).exists():
            shutil.copyfile(_beside(path, suffix), folder / f"copy{suffix}")
    return folder / "copy"


def unblock(path: Path) -> None:
    """A reader of a store that was read-only may have left its log's files so."""
    for suffix in ("-wal", "-shm"):
        with contextlib.suppress(OSError):
            if not (mode := _beside(path, suffix).stat().st_mode) & stat.S_IWUSR:
                _beside(path, suffix).chmod(mode | stat.S_IWUSR)

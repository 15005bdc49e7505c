"""The folder of an export or a compiled model, whose manifest lists its files."""

import contextlib
import json
import os
from collections.abc import Mapping
from pathlib import Path

from farm.loader import manifest, model_manifest
from records.atomic import replace_files
from records.errors import FarmError


def _inside(folder: Path, name: str) -> Path:
    if Path(name).is_absolute() or ".." in Path(name).parts:
        raise FarmError(f"the file name {name!r} leads out of {folder}")
    return folder / name


def _earlier_files(folder: Path) -> set[Path]:
    found: set[Path] = set()
    for listing in (manifest.MANIFEST, model_manifest.MANIFEST):
        with contextlib.suppress(OSError, ValueError, TypeError, KeyError):
            earlier = json.loads((folder / listing).read_bytes())
            if earlier["format_version"]:
                found |= {_inside(folder, name) for name in (listing, *earlier["files"])}
    return found


def write_folder(folder: Path, files: Mapping[str, bytes]) -> None:
    """Replace an earlier export, and nothing else. All is written before anything is replaced."""
    contents, earlier = (
        {_inside(folder, name): content for name, content in files.items()},
        _earlier_files(folder),
    )
    for path, content in contents.items():
        if path not in earlier and path.exists() and path.read_bytes() != content:
            raise FarmError(f"{path} exists and is not from an export; choose another folder for --to")
    for path in contents:
        path.parent.mkdir(parents=True, exist_ok=True)
    replace_files(contents)
    for path in earlier - contents.keys():
        path.unlink(missing_ok=True)
        with contextlib.suppress(OSError):  # it is not empty yet
            for parent in path.relative_to(folder).parents[:-1]:
                (folder / parent).rmdir()


def require_writable(folder: Path) -> None:
    """So that long work need not find out at its end."""
    nearest = next(path for path in (folder, *folder.absolute().parents) if path.exists())
    if not nearest.is_dir() or not os.access(nearest, os.W_OK | os.X_OK):
        raise FarmError(f"{nearest} is not a folder that can be written to; check --to")

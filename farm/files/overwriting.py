"""The rule for every `--to`: without `--force`, a command replaces only its own earlier output, and only unedited.

A text file shows that it is unedited by a seal, which is a digest of the rest of it. A folder's manifest is sealed, and
has the digests of the other files.
"""

import contextlib
import hashlib
import json
import os
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from farm.db.location import Location
from farm.records import export
from farm.records.atomic import replace_files
from farm.records.digest import file_digest
from farm.records.errors import FarmError
from farm.runtime import model_manifest

Manifest = dict[str, Any]
Objection = Callable[[Manifest], str | None]  # against replacing the earlier output that has this manifest

SEAL = "kernelfarm-sha256:" + "0" * 64
_SEAL = re.compile(rb"kernelfarm-sha256:[0-9a-f]{64}")
_KINDS = {export.MANIFEST: "an exported kernel", model_manifest.MANIFEST: "a compiled model"}
_LARGEST_FILE_BYTES = 1 << 28
_WRITING_S = 0.02


def sealed(content: bytes) -> bytes:
    """With a digest in the place of the last `SEAL`. Other line ends, as git may give it, do not break the seal."""
    before, _, after = content.rpartition(SEAL.encode())
    digest = hashlib.sha256(content.replace(b"\r\n", b"\n")).hexdigest()
    return before + SEAL[:-64].encode() + digest.encode() + after


def has_seal(content: bytes) -> bool:
    return _SEAL.search(content) is not None


def _is_edited(content: bytes) -> bool:
    if not (seals := list(_SEAL.finditer(content))):
        return False
    return sealed(content[: seals[-1].start()] + SEAL.encode() + content[seals[-1].end() :]) != content


def _refusal(cause: str, option: str = "--to") -> FarmError:
    return FarmError(f"{cause}; choose another {option}, or give --force to replace it")


def require_file(
    path: Path,
    what: str,
    is_own: Callable[[bytes], bool],
    force: bool,
    store: Location | None = None,
    option: str = "--to",
) -> None:
    """Raises `FarmError` unless `what` may be written there. `is_own` knows an earlier one by its content."""
    if store is not None and store.owns(path):
        raise FarmError(f"{option} {path} is the store itself")
    if path.exists() and not path.is_file():
        raise FarmError(f"{path} is not a regular file; choose another {option}")
    if force or not path.exists() or not (size := path.stat().st_size):
        return
    if size > _LARGEST_FILE_BYTES or not os.access(path, os.R_OK) or not is_own(content := path.read_bytes()):
        raise _refusal(f"{path} exists and is not {what}", option)
    if _is_edited(content):
        raise _refusal(f"{path} was edited after the farm wrote it", option)


def _inside(folder: Path, name: str) -> Path:
    if Path(name).is_absolute() or ".." in Path(name).parts:
        raise FarmError(f"the file name {name!r} leads out of {folder}")
    return folder / name


def _manifests(folder: Path) -> dict[str, Manifest]:
    found = {}
    for name in _KINDS:
        with contextlib.suppress(OSError, ValueError, TypeError, KeyError):
            earlier = json.loads((folder / name).read_bytes())
            earlier["files"] += earlier.get("header_files", [])
            if earlier["format_version"] and all(isinstance(each, str) for each in earlier["files"]):
                found[name] = earlier
    return found


def _edited_files(folder: Path, name: str, earlier: Manifest) -> list[Path]:
    paths = {each: path for each in earlier["files"] if (path := _inside(folder, each)).is_file()}
    if "sha256" not in earlier:  # older manifests have no digests, but were written last
        written = (folder / name).stat().st_mtime
        return [path for path in paths.values() if path.stat().st_mtime > written + _WRITING_S]
    edited = [path for each, path in paths.items() if file_digest(path) != earlier["sha256"].get(each)]
    return edited + [folder / name] * _is_edited((folder / name).read_bytes())


def require_folder(folder: Path, name: str, objection: Objection, force: bool, new: Mapping[Path, bytes] = {}) -> None:
    """Raises `FarmError` unless output with a manifest of this `name` may go there. Long work asks before it begins."""
    nearest = next(path for path in (folder, *folder.absolute().parents) if path.exists())
    if not nearest.is_dir() or not os.access(nearest, os.W_OK | os.X_OK):
        raise FarmError(f"{nearest} is not a folder that can be written to; check --to")
    if force:
        return
    theirs = {path for path in new if os.path.lexists(path)}
    for its_name, earlier in _manifests(folder).items():
        if cause := objection(earlier) if its_name == name else f"holds {_KINDS[its_name]}":
            raise _refusal(f"{folder} {cause}")
        if edited := [path for path in _edited_files(folder, its_name, earlier) if path.read_bytes() != new.get(path)]:
            raise _refusal(f"{edited[0]} was edited after the farm wrote it")
        theirs -= {folder / each for each in (its_name, *earlier["files"])}
    for path in sorted(theirs):
        if not path.is_file() or path.read_bytes() != new[path]:
            raise _refusal(f"{path} exists and is not from {_KINDS[name]}")


def write_folder(
    folder: Path, name: str, described: Manifest, files: Mapping[str, bytes], objection: Objection, force: bool
) -> Manifest:
    """Write the files and their manifest, which is returned. All is written before anything is replaced."""
    digests = {each: hashlib.sha256(content).hexdigest() for each, content in files.items()}
    text = sealed(json.dumps({**described, "sha256": digests, "seal": SEAL}, indent=2).encode() + b"\n")
    contents = {_inside(folder, each): content for each, content in {**files, name: text}.items()}
    require_folder(folder, name, objection, force, contents)
    earlier = {_inside(folder, each) for its, old in _manifests(folder).items() for each in (its, *old["files"])}
    for path in contents:
        path.parent.mkdir(parents=True, exist_ok=True)
    replace_files(contents)
    for path in earlier - contents.keys():
        path.unlink(missing_ok=True)
        with contextlib.suppress(OSError):  # it is not empty yet
            for parent in path.relative_to(folder).parents[:-1]:
                (folder / parent).rmdir()
    return dict(json.loads(text))

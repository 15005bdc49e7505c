"""An export's `kernel.json`."""

import dataclasses
import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from farm.records import decision_tree
from farm.records.errors import FarmError
from farm.records.kernel import DTYPE_BYTES, Arg, Geometry, Launch, arguments_from_json
from farm.records.ranges import RangeTree, Sizing

MANIFEST = "kernel.json"
PREDICTOR = "predictor.json"  # of a Triton kernel
# An export is written in the oldest version that can hold it.
SINGLE_VERSION = 1
BUNDLE_VERSION = 2  # adds exports of several winners
# Adds scratch args, null pointers, structs, tensor maps, 8-bit floats, clusters, cooperative launches and Triton,
# and ranges of shapes.
FORMAT_VERSION = 3


class _Files(dict[str, bytes]):
    def __missing__(self, name: str) -> bytes:
        raise FarmError(f"the export lacks its file {name}; `farm export` writes it")


@dataclass(frozen=True)
class Export:
    """One exported winner, with the contents of its files."""

    name: str
    target: str
    shape: dict[str, int]
    device: str
    args: tuple[Arg, ...]
    launches: tuple[Launch, ...]
    files: dict[str, bytes]
    scratch: dict[str, int]
    symbols: dict[str, str]
    assumes: dict[str, Any]
    config: dict[str, Any]
    # With dynamic variables: the tree that it is a leaf of, and how it is fitted to a shape.
    tree: RangeTree | None = None
    sizing: Sizing | None = None


def _arg(entry: dict[str, Any]) -> Arg:
    if entry["dtype"] not in DTYPE_BYTES:
        raise ValueError(f"unknown dtype {entry['dtype']!r}")
    shape = tuple(map(int, entry["shape"])) if "shape" in entry else None
    value = entry["value"] if shape is None else None
    flags: dict[str, Any] = {key: key in entry for key in ("symbol", "is_null")}
    return Arg(entry["name"], entry["dtype"], entry["role"], shape, value, entry.get("fill"), **flags)


def _launch(entry: dict[str, Any]) -> Launch:
    geometry = Geometry.from_json(entry) if "grid" in entry else None
    return Launch(entry["module"], entry["function"], arguments_from_json(entry["arguments"]), geometry)


def export_of(manifest: Mapping[str, Any], files: Mapping[str, bytes]) -> Export:
    return Export(
        name=manifest["kernel"],
        target=manifest["target"],
        shape=manifest["shape"],
        device=manifest["device"],
        args=tuple(map(_arg, manifest["args"])),
        launches=tuple(map(_launch, manifest["launches"])),
        files=_Files(files),
        scratch=manifest["scratch"],
        symbols=manifest["symbols"],
        assumes=manifest["assumes"],
        config=manifest.get("config", {}),
    )


def require_known_version(path: Path, version: int, newest: int) -> None:
    if version > newest:
        raise FarmError(
            f"{path} has format version {version}, from a newer release of kernelfarm; "
            f"this one reads up to {newest}. Upgrade kernelfarm."
        )


def rank_key(manifest: Mapping[str, Any]) -> tuple[bool, int]:
    """Of two winners that can both run, a measured one goes first, and then the one that uses more of the CPU."""
    return manifest["evidence"] != "measured", -len(manifest["assumes"]["arch"].split())


def _ranked_parts(folder: Path, winners: Sequence[Mapping[str, Any]]) -> list[Path]:
    def rank(winner: Mapping[str, Any]) -> Any:
        """An export from an earlier release has no `rank`; its dispatcher was ordered by the same key."""
        return winner.get("rank") or rank_key(json.loads((folder / winner["folder"] / MANIFEST).read_bytes()))

    return [folder / winner["folder"] for winner in sorted(winners, key=rank)]


def range_exports(manifest: Mapping[str, Any], read: Callable[[str], bytes]) -> list[Export]:
    """The binaries of a kernel with dynamic variables, tree by tree."""
    exports = []
    for stored in manifest["trees"]:
        box = {name: (int(low), int(high)) for name, (low, high) in stored["dynamic"].items()}
        own = {number: at for at, number in enumerate(stored["winners"])}
        tree = RangeTree(box, stored["shape"], decision_tree.renumbered(decision_tree.from_json(stored["tree"]), own))
        for winner in (manifest["winners"][number] for number in own):
            files = {name: read(f"{winner['folder']}/{name}") for name in winner["files"]}
            exports.append(dataclasses.replace(export_of(winner, files), tree=tree, sizing=Sizing.from_json(winner)))
    return exports


def read_export(folder: Path, is_part: bool = False) -> list[Export]:
    """Its winners: one, or those that its dispatcher chooses among, by rank."""
    path = folder / MANIFEST
    try:
        manifest = json.loads(path.read_bytes())
        require_known_version(path, manifest["format_version"], FORMAT_VERSION)
        if manifest.get("evidence") == "imported":
            raise FarmError(f"{path} is of an imported result, which has a config but no binary; tune the kernel")
        if "trees" in manifest:
            return range_exports(manifest, lambda name: (folder / name).read_bytes())
        if "winners" in manifest and not is_part:
            return [read_export(part, is_part=True)[0] for part in _ranked_parts(folder, manifest["winners"])]
        present = [name for name in manifest["files"] if (folder / name).exists()]
        needed = dict.fromkeys([*(each["module"] for each in manifest["launches"]), *present])
        return [export_of(manifest, {name: (folder / name).read_bytes() for name in needed})]
    except OSError as error:
        raise FarmError(f"cannot read {error.filename}: {error.strerror}; `farm export` writes it") from None
    except (ValueError, LookupError, TypeError, RecursionError) as error:
        raise FarmError(f"{path} is damaged ({type(error).__name__}: {error}); export the kernel again") from None

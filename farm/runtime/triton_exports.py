"""`farm.use`: gives `triton.autotune` the exported winners."""

import json
from pathlib import Path
from typing import Any

from farm.records.candidate import Shape
from farm.records.digest import digest
from farm.records.errors import FarmError
from farm.records.export import MANIFEST, Export, read_export
from farm.runtime.autotuner import Choice, add_chooser, device_name, pruned_configs
from farm.targets.triton.keys import flat, ptx_key, source_key

_winners: dict[str, Export] = {}  # by the source, the shape and the device


def _is_transformed(files: dict[str, bytes]) -> bool:
    return bool(ptx_key(files["kernel.ptx"]) != json.loads(files["triton.json"])["ptx_key"])


def choice_of(autotuner: Any, config: dict[str, Any], files: dict[str, bytes], args: Any, kwargs: Any) -> Choice | None:
    """For a stored winner. None if the kernel no longer allows its config."""
    if hasattr(autotuner, "params"):
        found = autotuner.config_of(config)
    else:
        listed = ((each, flat(each)) for each in pruned_configs(autotuner, args, kwargs))
        found = next(
            (each for each, its in listed if its == {k: v for k, v in config.items() if k in its or v != "None"}), None
        )
    return found and Choice(found, files if _is_transformed(files) else None)


def _choose(autotuner: Any, shape: Shape, args: Any, kwargs: Any) -> Choice | None:
    winner = _winners.get(digest(source_key(autotuner), shape, device_name()))
    return choice_of(autotuner, winner.config, winner.files, args, kwargs) if winner else None


def use(folder: Path) -> None:
    """`folder` is an export, or has exports in it."""
    folders = [folder] if (folder / MANIFEST).exists() else sorted(path.parent for path in folder.glob(f"*/{MANIFEST}"))
    exports = [each for its in folders or [folder] for each in read_export(its) if each.target == "triton"]
    if not exports:
        raise FarmError(f"{folder} holds no Triton kernel; `farm.load` takes the others")
    for each in exports:
        try:
            _winners[digest(json.loads(each.files["triton.json"])["source_key"], each.shape, each.device)] = each
        except (ValueError, KeyError, TypeError):
            raise FarmError(f"the triton.json of {each.name} in {folder} is damaged; export the kernel again") from None
    add_chooser(_choose, rank=0, needs_a_choice=not any(_is_transformed(each.files) for each in exports))

"""`farm.use`: gives `triton.autotune` the exported winners."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Any

from farm.records.candidate import Shape
from farm.records.digest import digest
from farm.records.errors import FarmError
from farm.records.export import MANIFEST, PREDICTOR, Export, read_export
from farm.runtime.autotuner import Choice, add_chooser, config_finder, device_name
from farm.targets.triton.keys import ptx_key, source_key

if TYPE_CHECKING:
    from farm.runtime.triton_prediction import ExportedPredictor

_winners: dict[str, Export] = {}  # by the source, the shape and the device
_predictors: dict[str, "ExportedPredictor"] = {}  # by the source


def _is_transformed(files: dict[str, bytes]) -> bool:
    return bool(ptx_key(files["kernel.ptx"]) != json.loads(files["triton.json"])["ptx_key"])


def choice_of(autotuner: Any, config: dict[str, Any], files: dict[str, bytes], args: Any, kwargs: Any) -> Choice | None:
    """For a stored winner. None if the kernel no longer allows its config."""
    found = config_finder(autotuner, args, kwargs)(config)
    return found and Choice(found, files if _is_transformed(files) else None)


def _choose(autotuner: Any, shape: Shape, args: Any, kwargs: Any) -> Choice | None:
    winner = _winners.get(digest(source := source_key(autotuner), shape, device_name()))
    if winner and (choice := choice_of(autotuner, winner.config, winner.files, args, kwargs)):
        return choice
    return _predictors[source].choose(autotuner, shape, args, kwargs) if source in _predictors else None


def use(folder: Path, predict: bool = False) -> None:
    """`folder` is an export, or has exports in it."""
    folders = [folder] if (folder / MANIFEST).exists() else sorted(path.parent for path in folder.glob(f"*/{MANIFEST}"))
    exports = [(its, each) for its in folders or [folder] for each in read_export(its) if each.target == "triton"]
    if not exports:
        raise FarmError(f"{folder} holds no Triton kernel; `farm.load` takes the others")
    sources = {}
    for its, each in exports:
        try:
            source = json.loads(each.files["triton.json"])["source_key"]
        except (ValueError, KeyError, TypeError):
            raise FarmError(f"the triton.json of {each.name} in {folder} is damaged; export the kernel again") from None
        sources[source], _winners[digest(source, each.shape, each.device)] = its, each
        _predictors.pop(source, None)
    if predict:
        from farm.runtime.triton_prediction import ExportedPredictor

        _predictors.update({source: ExportedPredictor(its / PREDICTOR) for source, its in sources.items()})
    add_chooser(_choose, rank=0, needs_a_choice=not any(_is_transformed(each.files) for _, each in exports))

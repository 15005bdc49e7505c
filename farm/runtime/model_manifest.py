"""A compiled model's `model.json`, and the files beside it."""

import json
from pathlib import Path
from typing import Any, NamedTuple

from farm.records.errors import FarmError
from farm.records.export import require_known_version
from farm.records.kernel import DTYPE_BYTES

MANIFEST, LIBRARY, WASM, WEIGHTS = "model.json", "model.so", "model.wasm", "weights.bin"
FORMAT_VERSION = 1


class Port(NamedTuple):
    """An input or an output."""

    name: str
    dtype: str
    shape: tuple[int, ...]  # for one sample
    batch_axis: int | None  # whose size is multiplied by the number of samples

    def shape_at(self, batch: int) -> tuple[int, ...]:
        return tuple(size * batch if at == self.batch_axis else size for at, size in enumerate(self.shape))

    @property
    def sizes(self) -> list[str]:
        """For people to read."""
        return [
            f"{size} * batch".removeprefix("1 * ") if at == self.batch_axis else str(size)
            for at, size in enumerate(self.shape)
        ]


def _port(entry: dict[str, Any]) -> Port:
    port = Port(entry["name"], entry["dtype"], tuple(map(int, entry["shape"])), entry["batch_axis"])
    if port.dtype not in DTYPE_BYTES or port.batch_axis not in (None, *range(len(port.shape))):
        raise ValueError(f"{port.name} is ill-formed")
    return port


def read_model(folder: Path) -> dict[str, Any]:
    """With its inputs and outputs as ports."""
    path = folder / MANIFEST
    try:
        manifest: dict[str, Any] = json.loads(path.read_bytes())
        require_known_version(path, manifest["format_version"], FORMAT_VERSION)
        ports = {key: list(map(_port, manifest[key])) for key in ("inputs", "outputs")}
        return manifest | ports | {"name": str(manifest["name"]), "targets": dict(manifest["targets"])}
    except OSError as error:
        raise FarmError(f"cannot read {path}: {error.strerror}; `farm compile` writes it") from None
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise FarmError(f"{path} is damaged ({type(error).__name__}: {error}); compile the model again") from None

"""A compiled model's `model.json`, and the files beside it."""

import json
import math
from pathlib import Path
from typing import Any, NamedTuple

from farm.records.errors import FarmError
from farm.records.export import require_known_version
from farm.records.kernel import DTYPE_BYTES

MANIFEST, LIBRARY, WASM, WEIGHTS = "model.json", "model.so", "model.wasm", "weights.bin"
FORMAT_VERSION = 2
FIXED_FORMAT_VERSION = 1  # of a model that has no symbolic dimension but its batch


class Port(NamedTuple):
    """An input or an output."""

    name: str
    dtype: str
    shape: tuple[Any, ...]  # for one sample: numbers, and for people to read, expressions of symbolic dimensions
    batch_axis: int | None  # whose size is multiplied by the number of samples

    def shape_at(self, batch: int) -> tuple[int, ...]:
        return tuple(size * batch if at == self.batch_axis else size for at, size in enumerate(self.shape))

    @property
    def layout(self) -> tuple[int, int, int]:
        """As the library's `layout` has it."""
        at, sizes = self.batch_axis or 0, [1 if isinstance(size, str) else size for size in self.shape]
        return math.prod(sizes[:at]), math.prod(sizes[at:]) * DTYPE_BYTES[self.dtype], self.batch_axis is not None

    @property
    def sizes(self) -> list[str]:
        """For people to read."""
        return [
            f"{size} * batch".removeprefix("1 * ") if at == self.batch_axis else str(size)
            for at, size in enumerate(self.shape)
        ]


def _port(entry: dict[str, Any]) -> Port:
    shape = tuple(size if isinstance(size, str) else int(size) for size in entry["shape"])
    port = Port(entry["name"], entry["dtype"], shape, entry["batch_axis"])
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

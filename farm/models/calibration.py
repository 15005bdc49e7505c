"""A calibration file: sample inputs, from which the ranges of a model's tensors are learnt."""

import zipfile
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from farm.records.errors import FarmError
from farm.records.kernel import is_inexact
from farm.runtime.model_manifest import Port
from farm.workers.arrays import Array, dtype_of

MAX_BYTES = 16 << 30  # unpacked


def _arrays(path: Path) -> dict[str, Array]:
    if not path.is_file():
        raise FarmError("is not a file" if path.exists() else "does not exist")
    try:
        loaded = np.load(path, allow_pickle=False)
        if isinstance(loaded, np.ndarray):
            return {"arr_0": loaded}
        with loaded:
            if sum(entry.file_size for entry in loaded.zip.infolist()) > MAX_BYTES:
                raise FarmError(f"holds over {MAX_BYTES >> 30} GiB")
            return {name: values for name in loaded.files if isinstance(values := loaded[name], np.ndarray)}
    except (OSError, ValueError, EOFError, MemoryError, zipfile.BadZipFile, zlib.error) as error:
        cause = "it is damaged, or of another kind" if "pickle" in str(error) else error
        raise FarmError(f"is not a .npz or .npy file of numbers ({cause}); write it with numpy.savez") from None


def _matched(arrays: dict[str, Array], inputs: Sequence[Port]) -> list[Array]:
    """By name in any letter case, or else in order."""
    folded = {name.casefold(): values for name, values in arrays.items()}
    found = [arrays.get(port.name, folded.get(port.name.casefold())) for port in inputs]
    if all(values is not None for values in found):
        return [values for values in found if values is not None]
    if len(arrays) == len(inputs) and (len(arrays) == 1 or all(name.startswith("arr_") for name in arrays)):
        return list(arrays.values())
    wanted = ", ".join(repr(port.name) for port in inputs)
    raise FarmError(f"has the arrays {', '.join(map(repr, arrays)) or 'none'}, but the model's inputs are {wanted}")


def _split(port: Port, values: Array) -> list[Array]:
    """Into the inputs of single runs."""
    if values.dtype.kind not in ("biuf" if is_inexact(port.dtype) else "biu"):
        raise FarmError(f"has {values.dtype} for {port.name!r}, which is {port.dtype}")
    with np.errstate(all="ignore"):
        values = values.astype(dtype_of(port.dtype), copy=False)
    if is_inexact(port.dtype) and not np.isfinite(values).all():
        raise FarmError(f"has values for {port.name!r} that are not finite")
    own = (1,) * (len(port.shape) - values.ndim) + values.shape[max(0, values.ndim - len(port.shape)) :]
    at, shape = (
        port.batch_axis or 0,
        tuple(b if isinstance(a, str) else a for a, b in zip(port.shape, own, strict=True)),
    )
    if values.shape == shape:
        return [values]
    if values.shape[1:] == shape and values.size:
        return [each.reshape(shape) for each in values]
    count = values.shape[at] // shape[at] if values.ndim == len(shape) and values.size and 0 not in shape else 0
    if not count or values.shape != (*shape[:at], count * shape[at], *shape[at + 1 :]):
        raise FarmError(f"has the shape {values.shape} for {port.name!r}, of which one sample is {shape}")
    return np.split(values, count, at)


def read_samples(path: Path, inputs: Sequence[Port]) -> list[Sequence[Array]]:
    """The inputs of each run. An input with only one sample serves them all."""
    try:
        columns = list(map(_split, inputs, _matched(_arrays(path), inputs)))
        if len(counts := {len(column) for column in columns} - {1}) > 1:
            raise FarmError(f"has inputs with different numbers of samples: {sorted(counts)}")
    except FarmError as error:
        raise FarmError(f"--int8: {path} {error}") from None
    return [[column[at % len(column)] for column in columns] for at in range(max(counts, default=1))]


def error_of(name: str, exact: Sequence[Array], found: Sequence[Array]) -> dict[str, Any]:
    """Of one output, over all samples. What is not a finite number is None."""
    a, b = np.array(exact, np.float64), np.array(found, np.float64)
    with np.errstate(all="ignore"):
        gaps = np.where(a == b, 0, a - b)
        relative = np.linalg.norm(gaps) / (np.linalg.norm(a[np.isfinite(a)]) or 1)
    figures = {"relative_error": relative, "largest_error": np.abs(gaps).max(initial=0)}
    is_scores = a.ndim == 3 and a.size and a.shape[-1] > 1
    figures["same_top_class"] = (a.argmax(-1) == b.argmax(-1)).mean() if is_scores else np.nan
    return {"output": name, **{key: float(value) if np.isfinite(value) else None for key, value in figures.items()}}

"""Makes a workload's data: the inputs, and the outputs that the user's reference computes from them."""

import dataclasses
import sys
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from records.errors import FarmError
from records.kernel import Arg, Workload
from workers.arrays import Array, as_bytes, dtype_of, expected_path, input_path, is_inexact, scalar, tolerance_path
from workers.compare import RTOL
from workers.user_code import load_function, place_of

_CHUNK = 1 << 20
_POSITIVE = (0.05, 0.95)


def _random(arg: Arg, count: int, generator: np.random.Generator) -> Array:
    if arg.values:
        return generator.choice(np.array(arg.values), count)
    if not is_inexact(arg.dtype):
        usual = (0, 1) if arg.dtype == "bool" else (0, 200) if arg.dtype[0] == "u" else (-100, 100)
        low, high = arg.range or usual
        return generator.integers(int(low), int(high), count, dtype_of(arg.dtype), endpoint=True)
    low, high = arg.range or (-1, 1)
    if "complex" in arg.dtype:
        return generator.uniform(low, high, 2 * count).view(np.complex128)
    return generator.uniform(low, high, count)


def _convert(values: Array, arg: Arg, origin: str) -> Array:
    """`values` in the arg's dtype and shape. Only rounding may change them, and only flattening the shape."""
    shape = arg.shape or ()
    size = int(np.prod(shape))
    flat = values.squeeze().ndim <= 1 or sum(length > 1 for length in shape) <= 1
    if values.size != size or not (flat or values.squeeze().shape == tuple(n for n in shape if n != 1)):
        raise FarmError(f"{origin} has the shape {list(values.shape)}, but {arg.name} has {list(shape)}")
    if values.dtype.kind in "OUSMm" or values.dtype.names or (values.dtype.kind == "c" and "complex" not in arg.dtype):
        raise FarmError(f"{origin} holds {values.dtype} values, but {arg.name} is {arg.dtype}")
    with np.errstate(all="ignore"):
        converted = values.astype(dtype_of(arg.dtype), copy=False)
    if not is_inexact(arg.dtype) and values.dtype.kind == "f" and not np.array_equal(converted, values):
        raise FarmError(f"{origin} holds {values.dtype} values that {arg.name}, an {arg.dtype} array, cannot")
    return converted


def _read_file(arg: Arg, path: str) -> Array:
    try:
        values = np.load(path, mmap_mode="r", allow_pickle=False)
        if not isinstance(values, np.ndarray):
            raise ValueError("it is an archive of several arrays")
    except (ValueError, EOFError, OSError) as error:
        reason = "it is not in NumPy's format" if "pickle" in str(error) else error
        raise FarmError(f"args.{arg.name}.file: cannot read {path} ({reason}); write it with numpy.save") from None
    if values.dtype.kind == "V" and values.itemsize == 2 and arg.dtype == "bfloat16":
        values = values.view(dtype_of(arg.dtype))  # how numpy.save writes bfloat16
    origin = f"args.{arg.name}.file: {path}"
    converted = _convert(values, arg, origin)
    if not is_inexact(arg.dtype) and not np.array_equal(converted.reshape(values.shape), values):
        raise FarmError(f"{origin} holds values outside the range of {arg.dtype}")
    return converted


def _write_input(arg: Arg, path: Path) -> None:
    with path.open("wb") as file:
        if arg.file is not None:
            file.write(as_bytes(_read_file(arg, arg.file)).data)
            return
        # Seeded by the name alone: every run, whatever its --seed, times the same data.
        generator = np.random.default_rng(zlib.crc32(arg.name.encode()))
        size = int(np.prod(arg.shape or ()))
        for start in range(0, size, _CHUNK):
            count = min(_CHUNK, size - start)
            values = _random(arg, count, generator) if arg.fill is None else np.full(count, arg.fill)
            file.write(as_bytes(values.astype(dtype_of(arg.dtype))).data)


def _call_reference(path: Path, name: str, inputs: Mapping[str, Any]) -> Any:
    modules = dict(sys.modules)
    try:
        return load_function("reference", path, name)(**inputs)
    except FarmError:
        raise
    except (Exception, SystemExit) as error:
        hint = f"; it is called with the keywords {', '.join(inputs)}" if isinstance(error, TypeError) else ""
        raise FarmError(f"reference: {place_of(error, path)}: {type(error).__name__}: {error}{hint}") from None
    finally:
        sys.modules.update(modules)


def _inputs(workload: Workload, folder: Path) -> dict[str, Any]:
    return {
        arg.name: (
            scalar(arg)[()]
            if arg.shape is None
            else np.fromfile(input_path(folder, arg), dtype_of(arg.dtype)).reshape(arg.shape)
        )
        for arg in workload.args
        if arg.role != "out"
    }


def _evaluated(workload: Workload, operator: str, folder: Path) -> Mapping[str, Array]:
    """If the usual data gives NaNs, as under a logarithm, positive data is tried too. A NaN checks next to nothing."""
    from workers.evaluation import evaluated

    def attempt(args: list[Arg]) -> tuple[int, Mapping[str, Array]]:
        for arg in args:
            _write_input(arg, input_path(folder, arg))
        outputs = evaluated(operator, _inputs(workload, folder))
        return sum(int(np.isnan(each).sum()) for each in outputs.values()), outputs

    nans, outputs = attempt([])
    if nans and (
        free := [
            arg for arg in workload.args if arg.has_data and is_inexact(arg.dtype) and not (arg.range or arg.values)
        ]
    ):
        fewer, outputs = attempt([dataclasses.replace(arg, range=_POSITIVE) for arg in free])
        outputs = outputs if fewer < nans else attempt(free)[1]
    return outputs


def _write_tolerances(workload: Workload, operator: str, outputs: Mapping[str, Array], folder: Path) -> None:
    """Schedules round differently, and an operator such as GELU makes tiny elements by cancelling large terms."""
    from workers.evaluation import large_size, rounding_noise

    noise = rounding_noise(operator, _inputs(workload, folder), outputs)
    for arg in (arg for arg in workload.args if arg.is_output and is_inexact(arg.dtype)):
        rtol = RTOL[arg.dtype] if workload.method.rtol is None else workload.method.rtol
        tolerance_path(folder, arg).write_text(repr(max(rtol * large_size(outputs[arg.name]), noise[arg.name])))


def _write_expected(workload: Workload, returned: Any, key: str, name: str, folder: Path) -> None:
    outputs = {arg.name: arg for arg in workload.args if arg.is_output}
    if not isinstance(returned, Mapping) and len(outputs) == 1 and returned is not None:
        returned = dict.fromkeys(outputs, returned)
    if not isinstance(returned, Mapping) or set(returned) != set(outputs):
        got = f"the keys {list(returned)}" if isinstance(returned, Mapping) else type(returned).__name__
        raise FarmError(f"reference: {name} must return its one output, or a dict of {list(outputs)}, not {got}")
    for arg in outputs.values():
        origin = f"{key}: what {name} returns"
        try:
            values = np.asarray(returned[arg.name])
        except (ValueError, TypeError, RuntimeError) as error:
            raise FarmError(f"{origin} for {arg.name} is not an array: {error}") from None
        values = _convert(values, arg, origin)
        if is_inexact(arg.dtype) and np.isnan(values).all():
            raise FarmError(f"{origin} for {arg.name} is all NaN, which checks nothing; give the inputs a `range`")
        as_bytes(values).tofile(expected_path(folder, arg))


def write_data(workload: Workload, reference: tuple[Path, str] | None, operator: str | None, folder: Path) -> None:
    """Fill `folder`. `operator` is a generated kernel's, as JSON, and is the reference if there is no other.

    This runs the user's code, so call it in a sandbox that is then discarded.
    """
    folder.mkdir(exist_ok=True)
    for arg in workload.args:
        if arg.has_data:
            _write_input(arg, input_path(folder, arg))
    if operator is not None:
        outputs = _evaluated(workload, operator, folder)
        if reference is None:
            _write_expected(workload, outputs, "op", "the operator", folder)
        if workload.method.atol is None:
            _write_tolerances(workload, operator, outputs, folder)
    if reference is not None:
        _write_expected(
            workload, _call_reference(*reference, _inputs(workload, folder)), "reference", reference[1], folder
        )

"""Makes a workload's data: the inputs, and the outputs that the user's reference computes from them."""

import contextlib
import dataclasses
import functools
import pickle
import resource
import sys
import zlib
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, cast

import numpy as np

from farm.records.data_sets import USUAL
from farm.records.digest import FileDigests
from farm.records.errors import FarmError
from farm.records.kernel import Arg, Workload, is_inexact
from farm.records.user_function import UserFunction
from farm.workers import variation
from farm.workers.arrays import Array, as_bytes, dtype_of, expected_path, input_path, map_file, scalar, tolerance_path
from farm.workers.compare import RTOL, large_size
from farm.workers.data_source import DataSource
from farm.workers.host_cpu import memory_bytes
from farm.workers.tolerances import scale_tolerances
from farm.workers.user_code import files_read, load_function, place_of

_CHUNK = 1 << 20
_POSITIVE = (0.05, 0.95)


def _random(arg: Arg, count: int, generator: np.random.Generator) -> Array:
    if arg.values:
        return generator.choice(np.array(arg.values), count)
    low, high = variation.usual_interval(arg)
    if not is_inexact(arg.dtype):
        return generator.integers(int(low), int(high), count, dtype_of(arg.dtype), endpoint=True)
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


def _read_file(arg: Arg, path: Path) -> Array:
    try:
        values = np.load(path, mmap_mode="r", allow_pickle=False)
        if not isinstance(values, np.ndarray):
            raise ValueError("it is an archive of several arrays")
    except (ValueError, EOFError, OSError) as error:
        reason = "it is not in NumPy's format" if "pickle" in str(error) else error
        raise FarmError(f"args.{arg.name}.file: cannot read {path} ({reason}); write it with numpy.save") from None
    if values.dtype.kind == "V" and values.itemsize == 2 and arg.dtype == "bfloat16":
        return values.view(dtype_of(arg.dtype))  # how numpy.save writes bfloat16
    return values


def _supplied(arg: Arg, data: Array | Path) -> Array:
    values = _read_file(arg, data) if isinstance(data, Path) else data
    origin = f"args.{arg.name}.file: {data}" if isinstance(data, Path) else f"the data of {arg.name}"
    converted = _convert(values, arg, origin)
    if not is_inexact(arg.dtype) and not np.array_equal(converted.reshape(values.shape), values):
        raise FarmError(f"{origin} holds values outside the range of {arg.dtype}")
    return converted


def _write_input(arg: Arg, path: Path) -> None:
    with path.open("wb") as file:
        # Seeded by the name alone: every run, whatever its --seed, times the same data.
        generator = np.random.default_rng(zlib.crc32(arg.name.encode()))
        size = int(np.prod(arg.shape or ()))
        for start in range(0, size, _CHUNK):
            count = min(_CHUNK, size - start)
            values = _random(arg, count, generator) if arg.fill is None else np.full(count, arg.fill)
            file.write(as_bytes(values.astype(dtype_of(arg.dtype))).data)


@functools.cache
def _loaded(reference: UserFunction) -> Callable[..., Any]:
    """Loaded once for all data sets, since its imports may take seconds."""
    if reference.pickled is None:
        return load_function("reference", reference.path, reference.name)
    sys.path[:] = reference.import_path
    return cast(Callable[..., Any], pickle.loads(reference.pickled))


def _call_reference(reference: UserFunction, inputs: Mapping[str, Any]) -> Any:
    try:
        return _loaded(reference)(**inputs)
    except FarmError:
        raise
    except (Exception, SystemExit) as error:
        hint = f"; it is called with the keywords {', '.join(inputs)}" if isinstance(error, TypeError) else ""
        raise FarmError(
            f"reference: {place_of(error, reference.path)}: {type(error).__name__}: {error}{hint}"
        ) from None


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


def _positive_path(folder: Path, arg: Arg) -> Path:
    """It exists if the arg's data was made positive, which the other data sets then keep to."""
    return folder / f"{arg.name}.positive"


def _evaluated(workload: Workload, operator: str, folder: Path) -> Mapping[str, Array]:
    """If the usual data gives NaNs, as under a logarithm, positive data is tried too. A NaN checks next to nothing."""
    from farm.workers.evaluation import evaluated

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
        for arg in free if fewer < nans else ():
            _positive_path(folder, arg).touch()
    return outputs


def _write_tolerances(workload: Workload, operator: str, outputs: Mapping[str, Array], folder: Path) -> None:
    """Schedules round differently, and an operator such as GELU makes tiny elements by cancelling large terms."""
    from farm.workers.evaluation import rounding_noise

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
        if workload.data_set == USUAL and is_inexact(arg.dtype) and np.isnan(values).all():
            raise FarmError(f"{origin} for {arg.name} is all NaN, which checks nothing; give the inputs a `range`")
        as_bytes(values).tofile(expected_path(folder, arg))


def write_data(workload: Workload, source: DataSource, folder: Path) -> FileDigests:
    """Fill `folder`. Returns the files that the reference has read.

    This runs the user's code, so call it in a sandbox that is then discarded.
    """
    folder.mkdir(exist_ok=True)
    supplied, reference, operator = source
    for arg in workload.args:
        if arg.name in supplied:
            as_bytes(_supplied(arg, supplied[arg.name])).tofile(input_path(folder, arg))
        elif arg.has_data:
            _write_input(arg, input_path(folder, arg))
    if operator is not None:
        outputs = _evaluated(workload, operator, folder)
        if reference is None:
            _write_expected(workload, outputs, "op", "the operator", folder)
        if workload.method.atol is None:
            _write_tolerances(workload, operator, outputs, folder)
    if reference is None:
        return {}
    inputs = _inputs(workload, folder)
    with files_read() as read:
        returned = _call_reference(reference, inputs)
    _write_expected(workload, returned, "reference", reference.name, folder)
    return read


def _vary_inputs(workload: Workload, usual_folder: Path, folder: Path) -> str | None:
    """Returns the `range`s that would rule the data set out, or None if it is of no use for these args."""
    ranges, is_special = [], False
    for arg in (arg for arg in workload.args if arg.has_data):
        values = map_file(input_path(usual_folder, arg)).view(dtype_of(arg.dtype)).reshape(arg.shape or ())
        if is_varied := variation.is_varied(arg, workload.data_set):
            is_kept_positive = _positive_path(usual_folder, arg).exists()
            bounded = dataclasses.replace(arg, range=_POSITIVE) if is_kept_positive else arg
            values, excluding, its_special = variation.draw(bounded, workload.data_set, values)
            ranges += [f"range = [{excluding[0]:.6g}, {excluding[1]:.6g}] on {arg.name}"] if excluding else []
            is_special |= its_special
        if workload.jitter and is_inexact(arg.dtype):
            as_bytes(variation.jittered(arg, values, workload.jitter)).tofile(input_path(folder, arg))
        elif is_varied:
            as_bytes(values).tofile(input_path(folder, arg))
        else:
            input_path(folder, arg).symlink_to(input_path(usual_folder, arg))
    return ", and ".join(ranges) if is_special else None


def write_data_set(workload: Workload, source: DataSource, usual_folder: Path, folder: Path) -> str | None:
    """As `write_data`, for another data set. Returns what `_vary_inputs` does; raises if the set has no answer."""
    folder.mkdir(exist_ok=True)
    _, reference, operator = source
    if (ranges := _vary_inputs(workload, usual_folder, folder)) is None or not (reference or operator):
        return ranges
    inputs = _inputs(workload, folder)
    with _bounded_memory(), np.errstate(all="ignore"):
        if reference is not None:
            returned = _call_reference(reference, inputs)
        else:
            from farm.workers.evaluation import evaluated

            try:
                returned = evaluated(operator or "", inputs)
            except Exception as error:  # as for an index that is out of range
                raise FarmError(f"op: evaluating it: {type(error).__name__}: {error}") from None
    _write_expected(workload, returned, "reference", reference.name if reference else "the operator", folder)
    if not scale_tolerances(workload, folder, usual_folder):
        raise FarmError("the reference has no finite answer")
    return ranges


@contextlib.contextmanager
def _bounded_memory() -> Iterator[None]:
    """A reference that takes an integer for a count must fail on a huge one, and not take the machine's memory."""
    before = resource.getrlimit(resource.RLIMIT_DATA)
    most = memory_bytes() // 2
    resource.setrlimit(resource.RLIMIT_DATA, (most if before[0] < 0 else min(most, before[0]), before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, before)

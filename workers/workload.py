"""Makes a workload's data: the inputs, and the outputs that the user's reference computes from them."""

import contextlib
import dataclasses
import pickle
import resource
import sys
import zlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from farm.records.data_sets import DATA_SETS, USUAL
from farm.records.digest import FileDigests
from farm.records.errors import FarmError
from farm.records.kernel import Arg, Workload, is_inexact
from farm.records.user_function import UserFunction
from farm.workers import user_code, variation
from farm.workers.arrays import (
    ML_DTYPES,
    Array,
    as_array,
    as_bytes,
    dtype_of,
    expected_path,
    input_path,
    map_file,
    scalar,
    shaped,
    tolerance_path,
    unknown_path,
    write_expected,
)
from farm.workers.compare import RTOL, large_size
from farm.workers.data_source import DataSource
from farm.workers.host_cpu import memory_bytes
from farm.workers.tolerances import scale_tolerances
from farm.workers.user_check import FUNCTION_FILE, UserCheck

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
    return variation.roundable(generator.uniform(low, high, count), arg)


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
    if values.dtype.kind == "V" and arg.dtype in ML_DTYPES and values.itemsize == dtype_of(arg.dtype).itemsize:
        return values.view(dtype_of(arg.dtype))  # how numpy.save writes those
    return values


def _supplied(arg: Arg, data: Array | Path, origin: str) -> Array:
    values = _read_file(arg, data) if isinstance(data, Path) else data
    origin = f"args.{arg.name}.file: {data}" if isinstance(data, Path) else origin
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


class _Fields(dict[str, Any]):
    """A struct, as a reference gets it."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(name)
        return self[name]


def _inputs(workload: Workload, folder: Path) -> dict[str, Any]:
    inputs: dict[str, Any] = {}
    for arg in (arg for arg in workload.args if arg.is_input or arg.is_null or arg.is_supplied):
        (*structs, name), fields = arg.name.split("."), inputs
        for struct in structs:
            fields = fields.setdefault(struct, _Fields())
        if arg.shape is None:
            fields[name] = None if arg.is_null else scalar(arg)[()]
        else:
            fields[name] = shaped(arg, np.fromfile(input_path(folder, arg), np.uint8))
    return inputs


def _by_arg(returned: Mapping[Any, Any], args: Sequence[Arg], prefix: str = "") -> dict[str, Any]:
    """A struct's field may stand in a dict of its own, as STRUCT.FIELD or, where no other has that name, as FIELD."""
    found: dict[str, Any] = {}
    for key, value in returned.items():
        name = f"{prefix}{key}"
        fields = [arg.name for arg in args if arg.name == name or arg.name.endswith(f".{name}")]
        name = fields[0] if len(fields) == 1 else name
        found |= _by_arg(value, args, f"{name}.") if isinstance(value, Mapping) else {name: value}
    return found


def _array(value: Any, origin: str) -> Array:
    try:
        return as_array(value)
    except (ValueError, TypeError, RuntimeError) as error:
        raise FarmError(f"{origin} is not an array: {error}") from None


def _drawn(workload: Workload, source: DataSource) -> dict[str, Array]:
    """What the spec's `inputs` function gives for this data set."""
    if source.inputs is None:
        return {}
    generator = np.random.default_rng(zlib.crc32(workload.data_set.encode()))
    returned = user_code.call("inputs", source.inputs, {**(source.shape or {}), "rng": generator})
    takers = {arg.name: arg for arg in workload.args if arg.has_data and arg.fill is None and not arg.is_supplied}
    origin, drawn = f"inputs: what {source.inputs.name} returns", {}
    if not isinstance(returned, Mapping):
        raise FarmError(f"{origin} must be a dict of arrays by name, not {type(returned).__name__}")
    for name, value in _by_arg(returned, workload.args).items():
        if name not in takers:
            raise FarmError(f"{origin} has {name!r}, but the input arrays with no other data are {list(takers)}")
        drawn[name] = _supplied(takers[name], _array(value, f"{origin} for {name}"), f"{origin} for {name}")
    return drawn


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


def _write_undecided(workload: Workload, operator: str, folder: Path) -> None:
    from farm.workers.evaluation import undecided

    masks = undecided(operator, _inputs(workload, folder))
    for arg in (arg for arg in workload.args if arg.name in masks and masks[arg.name].any()):
        masks[arg.name].repeat(dtype_of(arg.dtype).itemsize).tofile(unknown_path(folder, arg))


def _write_one_expected(workload: Workload, arg: Arg, value: Any, origin: str, folder: Path) -> None:
    values = _array(value, origin)
    values = values if workload.method.has_verify else _convert(values, arg, origin)
    if workload.data_set == USUAL and is_inexact(values.dtype.name) and np.isnan(values).all():
        raise FarmError(f"{origin} is all NaN, which checks nothing; give the inputs a `range`")
    write_expected(workload, arg, values, folder)


def _write_expected(workload: Workload, returned: Any, key: str, name: str, folder: Path) -> None:
    outputs = {arg.name: arg for arg in workload.args if arg.is_output}
    if isinstance(returned, Mapping):
        returned = _by_arg(returned, list(outputs.values()))
    elif len(outputs) == 1 and returned is not None:
        returned = dict.fromkeys(outputs, returned)
    if not isinstance(returned, Mapping) or set(returned) != set(outputs):
        got = f"the keys {list(returned)}" if isinstance(returned, Mapping) else type(returned).__name__
        raise FarmError(f"reference: {name} must return its one output, or a dict of {list(outputs)}, not {got}")
    for arg in outputs.values():
        _write_one_expected(workload, arg, returned[arg.name], f"{key}: what {name} returns for {arg.name}", folder)


def _write_verify(workload: Workload, verify: UserFunction, folder: Path) -> None:
    from farm.workers.pickling import pickled

    with user_code.using("verify", verify) as function:
        portable = dataclasses.replace(verify, pickled=pickled(function), import_path=tuple(sys.path))
    (folder / FUNCTION_FILE).write_bytes(pickle.dumps(portable))
    if all(expected_path(folder, arg).exists() for arg in workload.args if arg.is_output):
        UserCheck(workload, folder, folder).require_sense()


def write_data(workload: Workload, source: DataSource, folder: Path) -> FileDigests:
    """Fill `folder`. Returns the files that the user's functions have read.

    This runs the user's code, so call it in a sandbox that is then discarded.
    """
    folder.mkdir(exist_ok=True)
    with user_code.files_read() as read:
        drawn = _drawn(workload, source)
    for arg in workload.args:
        if arg.name in source.supplied:
            drawn[arg.name] = _supplied(arg, source.supplied[arg.name], f"args.{arg.name}.data")
        if arg.name in drawn:
            as_bytes(drawn.pop(arg.name)).tofile(input_path(folder, arg))
        elif arg.has_data:
            _write_input(arg, input_path(folder, arg))
        if source.expected and arg.name in source.expected:
            _write_one_expected(workload, arg, source.expected[arg.name], f"args.{arg.name}.expected", folder)
    if source.operator is not None:
        outputs = _evaluated(workload, source.operator, folder)
        if source.reference is None:
            _write_expected(workload, outputs, "op", "the operator", folder)
        _write_undecided(workload, source.operator, folder)
        if workload.method.atol is None:
            _write_tolerances(workload, source.operator, outputs, folder)
    if source.reference:
        inputs = _inputs(workload, folder)
        with user_code.files_read() as by_reference:
            returned = user_code.call("reference", source.reference, inputs)
        _write_expected(workload, returned, "reference", source.reference.name, folder)
        read |= by_reference
    if source.verify:
        with user_code.files_read() as by_verify:
            _write_verify(workload, source.verify, folder)
        read |= {path: content for path, content in by_verify.items() if Path(path).parent != folder}
    return read


def _vary_inputs(workload: Workload, drawn: Mapping[str, Array], usual_folder: Path, folder: Path) -> str | None:
    """Returns the `range`s that would rule the data set out, or None if it is of no use for these args.

    What the `inputs` function has `drawn` may have any structure, so only a `range` lets it be varied.
    """
    ranges, is_special = [], bool(drawn) and DATA_SETS[workload.data_set].varies in ("all", "inputs")
    for arg in (arg for arg in workload.args if arg.has_data):
        values = shaped(
            arg, as_bytes(drawn[arg.name]) if arg.name in drawn else map_file(input_path(usual_folder, arg))
        )
        arg = dataclasses.replace(arg, is_supplied=True) if arg.name in drawn else arg
        if is_varied := variation.is_varied(arg, workload.data_set) and (arg.name not in drawn or bool(arg.range)):
            is_kept_positive = _positive_path(usual_folder, arg).exists()
            bounded = dataclasses.replace(arg, range=_POSITIVE) if is_kept_positive else arg
            values, excluding, its_special = variation.draw(bounded, workload.data_set, values)
            ranges += [f"range = [{excluding[0]:.6g}, {excluding[1]:.6g}] on {arg.name}"] if excluding else []
            is_special |= its_special
        if workload.jitter and is_inexact(arg.dtype):
            as_bytes(variation.jittered(arg, values, workload.jitter)).tofile(input_path(folder, arg))
        elif is_varied or arg.name in drawn:
            as_bytes(values).tofile(input_path(folder, arg))
        else:
            input_path(folder, arg).symlink_to(input_path(usual_folder, arg))
    return ", and ".join(ranges) if is_special else None


def write_data_set(workload: Workload, source: DataSource, usual_folder: Path, folder: Path) -> str | None:
    """As `write_data`, for another data set. Returns what `_vary_inputs` does; raises if the set has no answer."""
    folder.mkdir(exist_ok=True)
    reference, operator = source.reference, source.operator
    if workload.method.has_verify:
        (folder / FUNCTION_FILE).symlink_to(usual_folder / FUNCTION_FILE)
    ranges = _vary_inputs(workload, _drawn(workload, source), usual_folder, folder)
    if ranges is None or not (reference or operator):
        return ranges
    inputs = _inputs(workload, folder)
    with _bounded_memory(), np.errstate(all="ignore"):
        if reference is not None:
            returned = user_code.call("reference", reference, inputs)
        else:
            from farm.workers.evaluation import evaluated

            try:
                returned = evaluated(operator or "", inputs)
            except Exception as error:  # as for an index that is out of range
                raise FarmError(f"op: evaluating it: {type(error).__name__}: {error}") from None
    _write_expected(workload, returned, "reference", reference.name if reference else "the operator", folder)
    if operator and not workload.jitter:
        _write_undecided(workload, operator, folder)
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

"""The arrays in a model, whose data may be in the file or beside it."""

import math
import os
from pathlib import Path
from typing import Any

import numpy as np
import numpy.typing as npt
import onnx
from onnx import TensorProto, helper, numpy_helper

from kernelgen.expr.dtypes import BOOL, FLOATS, INTEGERS, QUARTERS
from kernelgen.graph.nodes import ModelError
from kernelgen.onnx.operands import checked_shape

_NAMES = {code: helper.tensor_dtype_to_np_dtype(code).name for code in helper.get_all_tensor_dtypes()}
DTYPES = {code: name for code, name in _NAMES.items() if name in (*FLOATS, *INTEGERS, BOOL) and name not in QUARTERS}


def dtype_name(code: int) -> str:
    return "string" if code == TensorProto.STRING else _NAMES.get(code, f"number {code}")


def text(value: str | bytes) -> str:
    """Protobuf gives bytes for a name that is not UTF-8."""
    return value if isinstance(value, str) else value.decode(errors="backslashreplace")


def _folders(model: Path) -> list[Path]:
    """Where external data may lie. In Hugging Face's cache, the model and its data are both links into `blobs`."""
    folder = Path(os.path.realpath(model.parent))
    store = Path(os.path.realpath(model)).parent
    return [folder, store] if model.is_symlink() and store.name == "blobs" else [folder]


def _external_file(model: Path, location: str, of: str) -> Path:
    if not location or "\0" in location:
        raise ModelError(f"{of} is external, but {location!r} names no file")
    file = Path(os.path.realpath(model.parent / location))
    is_plain = not os.path.isabs(location) and os.pardir not in Path(os.path.normpath(location)).parts
    if not is_plain or not any(map(file.is_relative_to, _folders(model))):
        raise ModelError(f"{of} is in {location!r}, which lies outside the model's folder; copy it beside the model")
    if not os.path.isfile(file):
        raise ModelError(f"{of} is in {location!r}, which is missing; it belongs beside the model")
    return file


def _external_data(tensor: TensorProto, model: Path, of: str) -> bytes:
    entries = {text(entry.key): text(entry.value) for entry in tensor.external_data}
    location = entries.get("location", "")
    file = _external_file(model, location, of)
    needed = math.prod(tensor.dims) * helper.tensor_dtype_to_np_dtype(tensor.data_type).itemsize
    given = [entries.get("offset", "0"), entries.get("length", str(needed))]
    if not all(number.isdecimal() and len(number) < 20 for number in given):
        raise ModelError(f"{of} has the offset {given[0]!r:.40} and the length {given[1]!r:.40} in {location!r}")
    offset, length = map(int, given)
    # Other dtypes may pack several elements into a byte.
    if length > needed or (length < needed and tensor.data_type in DTYPES):
        raise ModelError(f"{of} has {length} bytes in {location!r}, but its shape {list(tensor.dims)} needs {needed}")
    try:
        if (size := file.stat().st_size) < offset + length:
            raise ModelError(f"{location!r} is too short: it has {size} bytes, and {of} ends at {offset + length}")
        with file.open("rb") as stream:
            stream.seek(offset)
            return stream.read(length)
    except OSError as error:
        raise ModelError(f"{of} is in {location!r}, which cannot be read: {error.strerror}") from error


def array_of(tensor: TensorProto, model: Path, name: str) -> npt.NDArray[Any]:
    """It is read-only, since every graph of the model shares it."""
    of = f"the tensor {name!r}"
    shape = checked_shape(tensor.dims, of)
    if tensor.data_type not in _NAMES:
        raise ModelError(f"{of} has the unknown dtype {dtype_name(tensor.data_type)}")
    if tensor.data_location == TensorProto.EXTERNAL:
        data = _external_data(tensor, model, of)
        if tensor.data_type in DTYPES:
            return np.frombuffer(data, helper.tensor_dtype_to_np_dtype(tensor.data_type)).reshape(shape)
        tensor = TensorProto(dims=shape, data_type=tensor.data_type, raw_data=data)
    try:
        array = numpy_helper.to_array(tensor)
    except (ValueError, TypeError, onnx.checker.ValidationError) as error:
        kind = f"{dtype_name(tensor.data_type)}{list(shape)}"
        raise ModelError(f"{of} is {kind}, but its data has the wrong length: {error}") from error
    array.flags.writeable = False
    return array

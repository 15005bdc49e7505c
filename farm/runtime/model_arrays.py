"""The device arrays that a compiled model takes and gives."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

from farm.records.kernel import Arg
from farm.runtime.readers import layout_of, read
from farm.targets.binding import require_layout
from farm.targets.cuda.device_array import DeviceArray, torch_stream
from farm.targets.cuda.libcuda import driver
from farm.targets.plan import torch_dtype
from farm.workers.arrays import is_tensor


def on_gpu(value: Any) -> bool:
    return bool(value.is_cuda) if is_tensor(value) else hasattr(value, "__cuda_array_interface__")


def address_of(arg: Arg, value: Any) -> int:
    layout = layout_of(value)
    require_layout(arg, layout.dtype, layout.shape)
    if not layout.is_dense:
        raise ValueError(f"{arg.name} must be contiguous")
    return int(read(value)[1])


@contextlib.contextmanager
def on_their_device(arrays: Sequence[Any]) -> Iterator[tuple[int, int]]:
    """The GPU of these device arrays, and the stream of the first, with the others' streams waited for."""
    layouts = list(map(layout_of, arrays))
    if len(gpus := {layout.gpu or 0 for layout in layouts}) > 1:
        raise ValueError(f"the arrays lie on several GPUs: {sorted(gpus)}")
    gpu = gpus.pop()
    streams = [torch_stream()(gpu) if layout.kind == "torch" else layout.stream or 0 for layout in layouts]
    with driver().visiting(gpu):
        for other in set(streams) - {streams[0]}:
            driver().synchronize(other)
        yield gpu, streams[0]


def new_array(arg: Arg, like: Any, gpu: int, stream: int) -> Any:
    return like.new_empty(arg.shape, dtype=torch_dtype(arg)) if is_tensor(like) else DeviceArray(arg, gpu, stream)

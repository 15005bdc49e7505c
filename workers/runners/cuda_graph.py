"""A CUDA graph of some launches. pycuda has no graphs, so these few calls go to the driver directly."""

import ctypes
from collections.abc import Callable
from typing import Any

from records.measurement import CandidateError

_THREAD_LOCAL_CAPTURE = 1


def _call(name: str, *arguments: Any) -> None:
    if status := ctypes.CDLL("libcuda.so.1")[name](*arguments):
        raise CandidateError("launch_error", f"{name} failed with the driver's error {status}")


class Graph:
    """What `enqueue` puts on the stream, recorded to be launched as one."""

    def __init__(self, stream_handle: int, enqueue: Callable[[], None]) -> None:
        self._stream, graph, self._ready = ctypes.c_void_p(stream_handle), ctypes.c_void_p(), ctypes.c_void_p()
        _call("cuStreamBeginCapture_v2", self._stream, _THREAD_LOCAL_CAPTURE)
        try:
            enqueue()
        finally:
            _call("cuStreamEndCapture", self._stream, ctypes.byref(graph))
        _call("cuGraphInstantiateWithFlags", ctypes.byref(self._ready), graph, ctypes.c_ulonglong(0))
        _call("cuGraphDestroy", graph)
        _call("cuGraphUpload", self._ready, self._stream)  # or the first launch would include the upload

    def launch(self) -> None:
        _call("cuGraphLaunch", self._ready, self._stream)

    def destroy(self) -> None:
        _call("cuGraphExecDestroy", self._ready)

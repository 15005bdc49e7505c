"""The stand-in driver's streams, events and graphs, with its rules for capture."""

import ctypes
from types import SimpleNamespace

from standin_state import (
    CAPTURE_IMPLICIT,
    CAPTURE_INVALIDATED,
    CAPTURE_ISOLATION,
    CAPTURED_EVENT,
    ILLEGAL_STATE,
    NOT_READY,
    enqueue,
    handles,
    held,
    is_captured,
    log,
    new,
    put,
    refuse_if,
    require,
    state,
    u32,
    wait,
)

EXTERNAL = 1


def cuCtxSynchronize():
    log("synchronize", "context")
    refuse_if(True)
    wait()


def cuStreamCreate(out, flags):
    new(out)


def cuStreamSynchronize(stream):
    log("synchronize", stream)
    refuse_if(is_captured(stream))
    refuse_if(stream in (0, 1), CAPTURE_IMPLICIT)
    wait()


def cuEventCreate(out, flags):
    new(out, at_ms=None, is_captured=False)


def cuEventDestroy_v2(event):
    del handles[event]


def cuEventRecordWithFlags(event, stream, flags):
    require(is_captured(stream) or u32(flags) != EXTERNAL, ILLEGAL_STATE)
    held(event).is_captured = is_captured(stream) and u32(flags) != EXTERNAL
    if not is_captured(stream):
        state.gpu_ms = held(event).at_ms = max(state.gpu_ms, state.host_ms)


def cuEventRecord(event, stream):
    cuEventRecordWithFlags(event, stream, 0)


def cuStreamWaitEvent(stream, event, flags):
    log("wait", stream)
    if u32(flags) == EXTERNAL:
        require(is_captured(stream), ILLEGAL_STATE)
    elif is_captured(stream):
        refuse_if(not held(event).is_captured and held(event).at_ms is not None, CAPTURE_ISOLATION)
    else:
        require(not held(event).is_captured, CAPTURED_EVENT)


def cuEventQuery(event):
    require(not held(event).is_captured, CAPTURED_EVENT)
    require(held(event).at_ms <= state.host_ms, NOT_READY)


def cuEventSynchronize(event):
    require(not held(event).is_captured, CAPTURED_EVENT)
    wait()


def cuEventElapsedTime(out, start, end):
    require(None not in (held(start).at_ms, held(end).at_ms), 400)
    cuEventQuery(end)
    put(out, held(end).at_ms - held(start).at_ms, ctypes.c_float)


def cuEventElapsedTime_v2(out, start, end):
    cuEventElapsedTime(out, start, end)


def cuThreadExchangeStreamCaptureMode(mode):
    place = ctypes.c_int.from_address(mode)
    place.value, state.capture_mode = state.capture_mode, place.value


def cuStreamBeginCapture_v2(stream, mode):
    require(held(stream) and state.capture is None)  # the default stream cannot be captured
    graph = new(0, work=[], owned=[])
    state.capture = SimpleNamespace(stream=stream, mode=u32(mode), graph=graph, work=held(graph).work, is_invalid=False)


def cuStreamGetCaptureInfo_v2(stream, status, number, graph):
    require(state.capture is None or stream not in (0, 1), CAPTURE_IMPLICIT)
    put(status, is_captured(stream) and 1 + state.capture.is_invalid, ctypes.c_int)
    put(graph, is_captured(stream) and state.capture.graph)


def cuStreamIsCapturing(stream, status):
    cuStreamGetCaptureInfo_v2(stream, status, 0, 0)


def cuStreamEndCapture(stream, out):
    require(is_captured(stream), ILLEGAL_STATE)
    capture, state.capture = state.capture, None
    require(not capture.is_invalid, CAPTURE_INVALIDATED)
    put(out, capture.graph)


def cuUserObjectCreate(out, pointer, destroy, references, flags):
    require(u32(references) == u32(flags) == 1)
    new(out, destroy=lambda: ctypes.CFUNCTYPE(None, ctypes.c_void_p)(destroy)(pointer), references=1)


def cuGraphRetainUserObject(graph, owner, count, flags):
    require(u32(count) == 1)
    held(owner).references += u32(flags) != 1  # unless the caller's reference is moved
    held(graph).owned.append(held(owner))


def cuGraphInstantiateWithFlags(out, graph, flags):
    new(out, **vars(held(graph)))
    for owner in held(graph).owned:
        owner.references += 1


def cuGraphUpload(graph, stream):
    held(graph)


def cuGraphLaunch(graph, stream):
    log("graph", len(held(graph).work))
    enqueue(lambda: sum(work() for work in held(graph).work if not state.fault), stream)


def cuGraphDestroy(graph):
    for owner in handles.pop(graph).owned:
        owner.references -= 1
        if not owner.references:
            log("released")
            owner.destroy()


def cuGraphExecDestroy(graph):
    cuGraphDestroy(graph)

"""What the stand-in driver's parts share: its GPUs, its memory, its simulated clocks, and how work is queued."""

import ctypes
import itertools
import json
import os
import uuid
from pathlib import Path
from types import SimpleNamespace

import numpy as np

from ptxopt.emulator.memory import Memory

INVALID, NOT_READY, ILLEGAL_STATE = 1, 600, 401
CAPTURE_UNSUPPORTED, CAPTURE_INVALIDATED, CAPTURE_ISOLATION, CAPTURE_IMPLICIT, CAPTURED_EVENT = 900, 901, 905, 906, 907
RELAXED = 2
HOST_LAUNCH_MS = 0.008

GPUS = [each.split(":") for each in os.environ.get("STANDIN_GPUS", "").split(",") if each]
state = SimpleNamespace(pid=None, contexts=[], fault=0, fault_seen=False, host_ms=0.0, gpu_ms=0.0)
state.capture, state.capture_mode = None, 0
state.limits = {}
state.watts = state.millijoules = 0
state.is_shared = False  # whether a neighbour takes half of the GPU's time
memory, handles, numbers = Memory(), {}, itertools.count(0x1000, 16)


class DriverError(Exception):
    pass


def require(condition, code=INVALID):
    if not condition:
        raise DriverError(code)


def log(*words):
    if path := os.environ.get("STANDIN_LOG"):
        with open(path, "a") as file:
            print(os.getpid(), *words, file=file)


def injected(call):
    """The error that STANDIN_FAULTS has for this call, or 0. That file is a JSON list of [call, error, times]."""
    path = Path(os.environ.get("STANDIN_FAULTS", ""))
    for fault in (faults := json.loads(path.read_text()) if path.is_file() else []):
        if fault[0] == call and fault[2] > 0:
            fault[2] -= 1
            path.write_text(json.dumps(faults))
            return fault[1]
    return 0


def u32(word):
    return word & 0xFFFFFFFF


def put(pointer, value, kind=ctypes.c_uint64):
    if pointer:
        kind.from_address(pointer).value = value


def put_text(pointer, room, text):
    ctypes.memmove(pointer, text.encode()[: u32(room) - 1] + b"\0", min(u32(room), len(text) + 1))


def new(pointer, **fields):
    handles[number := next(numbers)] = SimpleNamespace(**fields)
    put(pointer, number)
    return number


def held(handle):
    require(handle in handles, 400)
    return handles[handle]


def gpu(device):
    require(u32(device) < len(GPUS), 101)
    return GPUS[u32(device)]


def uuid_of(device):
    return uuid.uuid5(uuid.NAMESPACE_OID, f"{device} {GPUS[device]}")


def device_bytes(address, nbytes):
    try:
        return memory.view(address, nbytes)
    except KeyError:
        raise DriverError(INVALID) from None


def host_bytes(address, nbytes):
    return np.frombuffer((ctypes.c_char * nbytes).from_address(address), np.uint8)


def is_captured(stream):
    return state.capture is not None and state.capture.stream == stream


def refuse_if(is_forbidden, code=CAPTURE_UNSUPPORTED):
    """A call that a capture forbids fails, and so does the capture."""
    if is_forbidden and state.capture is not None:
        state.capture.is_invalid = True
        raise DriverError(code)


def unsafe():
    """For the calls that no graph can record, which a thread may make during a capture only if it says so."""
    refuse_if(state.capture is not None and RELAXED not in (state.capture.mode, state.capture_mode))


def enqueue(work, stream):
    """`work` does something and returns its milliseconds. A fault shows only when the host next waits."""
    state.host_ms += HOST_LAUNCH_MS
    refuse_if(stream in (0, 1), CAPTURE_IMPLICIT)  # the default stream would wait for the captured one
    if is_captured(stream):
        require(not state.capture.is_invalid, CAPTURE_INVALIDATED)
        state.capture.work.append(work)
    elif not state.fault:
        try:
            state.gpu_ms = max(state.gpu_ms, state.host_ms) + work()
        except DriverError:  # a graph's memory has gone
            state.fault = 700


def wait():
    state.host_ms, state.fault_seen = max(state.host_ms, state.gpu_ms), bool(state.fault)
    require(not state.fault, state.fault)

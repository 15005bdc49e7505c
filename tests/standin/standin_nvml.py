"""A stand-in for NVML, for tests alone.

STANDIN_NVML is a JSON list of what the GPU is like at each reading; the last entry then stays. An entry may set
`sm_mhz`, `reasons`, `others`, `celsius`, `utilisation`, `watts` and `counter`, and a null is a field that the GPU does
not support. The `others` are idle unless `working` is set. Unless `watts` is set, the GPU draws one for each thread in
a block of the last launch. It has either the calls that CUDA 14 removes, if `old` is set, or else their successors.
"""

import ctypes
import json
import os

from standin_state import GPUS, put, put_text, state, uuid_of

INVALID, NOT_SUPPORTED, NOT_FOUND, INSUFFICIENT_SIZE, NO_SUCH_FUNCTION = 2, 3, 6, 7, 13
CARD, SLICE = 0x1000, 0x2000
_readings = json.loads(os.environ.get("STANDIN_NVML", "[{}]"))
_USUAL = {"sm_mhz": 1700, "reasons": 0, "others": 0, "celsius": 55, "utilisation": 97, "counter": True}
_now = _USUAL | _readings[0]
_is_old = _now.get("old")
_error = ctypes.create_string_buffer(b"Not Supported")


def dispatch(name, arguments):
    function = globals()[name]
    return function(*arguments[: function.__code__.co_argcount]) or 0


def _answer(out, value, kind=ctypes.c_uint):
    return NOT_SUPPORTED if value is None else put(out, value, kind)


def nvmlInitWithFlags(flags):
    return 0


def nvmlErrorString(code):
    return ctypes.addressof(_error)


def nvmlSystemGetDriverVersion(out, room):
    put_text(out, room, "580.00-standin")


def nvmlDeviceGetHandleByUUID(text, out):
    for index, (name, _) in enumerate(GPUS):
        if ctypes.string_at(text).decode() == f"{'MIG' if ' MIG ' in name else 'GPU'}-{uuid_of(index)}":
            return put(out, SLICE if " MIG " in name else CARD)
    return NOT_FOUND


def nvmlDeviceGetDeviceHandleFromMigDeviceHandle(device, out):
    return put(out, CARD) if device == SLICE else INVALID


def _reasons(device, out):
    """A reading asks this first."""
    reading = _readings.pop(0) if len(_readings) > 1 else _readings[0]
    _now.update(_USUAL | reading)
    state.is_shared = reading.get("working", False)
    return _answer(out, _now["reasons"] if device == CARD else None, ctypes.c_ulonglong)


def nvmlDeviceGetCurrentClocksEventReasons(device, out):
    return NO_SUCH_FUNCTION if _is_old else _reasons(device, out)


def nvmlDeviceGetCurrentClocksThrottleReasons(device, out):
    return _reasons(device, out) if _is_old else NO_SUCH_FUNCTION


def nvmlDeviceGetClockInfo(device, clock, out):
    return _answer(out, None if device == SLICE else _now["sm_mhz"] if clock & 255 == 1 else 9000)


def nvmlDeviceGetTemperatureV(device, out):
    return NO_SUCH_FUNCTION if _is_old else _answer(out + 8, _now["celsius"])


def nvmlDeviceGetTemperature(device, sensor, out):
    return _answer(out, _now["celsius"]) if _is_old else NO_SUCH_FUNCTION


def nvmlDeviceGetPowerUsage(device, out):
    """In milliwatts."""
    watts = _now.get("watts", state.watts)
    return _answer(out, None if watts is None else 1000 * watts)


def nvmlDeviceGetTotalEnergyConsumption(device, out):
    """In whole millijoules, since the driver was loaded."""
    return _answer(out, 10**9 + int(state.millijoules) if _now["counter"] else None, ctypes.c_ulonglong)


def nvmlDeviceGetUtilizationRates(device, out):
    """Two percentages: the multiprocessors', and the memory's."""
    return _answer(out, _now["utilisation"]) or _answer(out + 4, 11)


def nvmlDeviceGetGraphicsRunningProcesses_v3(device, count, out):
    return _answer(count, 0)


def nvmlDeviceGetComputeRunningProcesses_v3(device, count, out):
    if _now["others"] is None:
        return NOT_SUPPORTED
    room = ctypes.c_uint.from_address(count).value
    put(count, needed := 1 + _now["others"], ctypes.c_uint)
    if room < needed:
        return INSUFFICIENT_SIZE
    for index in range(needed):  # as in a container, the ids are the host's and none is ours
        put(out + 24 * index, 4_000_000 + index, ctypes.c_uint)
    return 0


def nvmlDeviceGetCount_v2(out):
    """Ray asks this as it starts. The tests declare their GPUs to it themselves."""
    return _answer(out, 0)


def nvmlShutdown():
    return 0

"""Compiles and loads the runtime and translated kernels. The structures mirror runtime/state.h."""

import ctypes
import functools
import os
import platform
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path

from ptxopt.emulator.errors import UnsupportedError

RUNTIME = Path(__file__).with_name("runtime")
WINDOW_BITS = 40
GENERIC, SHARED, LOCAL, CONSTANT, PARAMETER, FUNCTION, GLOBAL = range(7)
WRITTEN, ATOMIC = 1, 2

COUNTERS = (
    "load_requests load_sectors store_requests store_sectors atomic_requests atomic_sectors lines block_sectors "
    "shared_requests shared_wavefronts bank_conflicts local_requests constant_requests barriers "
    "thread_instructions written_bytes tensor_work"
).split()


class Window(ctypes.Structure):
    _fields_ = (
        ("bytes", ctypes.c_void_p),
        ("marks", ctypes.c_void_p),
        ("size", ctypes.c_uint64),
        ("name", ctypes.c_char_p),
    )


class Launch(ctypes.Structure):
    _fields_ = (
        ("entry", ctypes.c_void_p),
        ("windows", ctypes.POINTER(Window)),
        ("window_count", ctypes.c_uint64),
        ("shared_layout", ctypes.c_char_p),
        *(
            (name, ctypes.c_uint32)
            for name in ("shared_span", "dynamic_shared", "total_shared", "sites", "basic_blocks", "unwritten")
        ),
        ("grid", ctypes.c_uint32 * 3),
        ("block", ctypes.c_uint32 * 3),
        ("warp_visits", ctypes.c_void_p),
        ("counts", ctypes.c_uint64 * len(COUNTERS)),
        ("message", ctypes.c_char * 600),
    )


def _compile(inputs: Sequence[str], text: str, mode: int) -> ctypes.CDLL:
    compiler = shlex.split(os.environ.get("CC", "")) or [next(filter(shutil.which, ("gcc", "clang")), "cc")]
    # PTX rounds after each instruction, and its integers wrap.
    exact = ["-ffp-contract=off", "-fwrapv", "-fno-strict-aliasing", "-fno-math-errno"]
    native = ["-march=native"] if platform.machine() == "x86_64" else []
    with tempfile.TemporaryDirectory() as folder:
        library = str(Path(folder, "emulated.so"))
        command = [*compiler, "-shared", "-fPIC", "-pipe", "-w", *exact, *native, f"-I{RUNTIME}", *inputs]
        try:
            done = subprocess.run([*command, "-lm", "-o", library], input=text, capture_output=True, text=True)
        except OSError as error:
            raise UnsupportedError(f"the emulator needs a C compiler, and cannot run {compiler[0]}: {error}") from None
        if done.returncode:
            raise UnsupportedError(f"the emulator's C does not compile: {done.stderr[:1000]}")
        return ctypes.CDLL(library, mode)


@functools.cache
def runtime() -> ctypes.CDLL:
    # As one unit, so that the hot paths inline. _FORTIFY_SOURCE forbids jumping to another stack.
    text = "".join(f'#include "{path.name}"\n' for path in sorted(RUNTIME.glob("*.c")))
    flags = ["-O2", "-U_FORTIFY_SOURCE", "-fvisibility=hidden", "-x", "c", "-"]
    return _compile(flags, text, ctypes.RTLD_GLOBAL)


def load(text: str, optimise: bool) -> ctypes.CDLL:
    runtime()
    return _compile(["-O1" if optimise else "-O0", "-fno-plt", "-x", "c", "-"], text, ctypes.RTLD_LOCAL)

"""Compiles and loads the runtime and translated kernels. The structures mirror runtime/state.h."""

import ctypes
import functools
import hashlib
import os
import platform
import shlex
import shutil
import subprocess
import tempfile
import threading
from collections.abc import Sequence
from pathlib import Path

from ptxopt.emulator.errors import UnsupportedError
from ptxopt.file_cache import FileCache

RUNTIME = Path(__file__).with_name("runtime")
WINDOW_BITS = 40
GENERIC, SHARED, LOCAL, CONSTANT, PARAMETER, FUNCTION, GLOBAL = range(7)
WRITTEN, ATOMIC = 1, 2
FAULTING, STALE, FRESH = range(3)
FINISHED, FAULTED, LACKING = range(3)
CALLBACK = ctypes.CFUNCTYPE(None)

_loading = threading.Lock()

COUNTERS = (
    "load_requests load_sectors store_requests store_sectors atomic_requests atomic_sectors lines block_sectors "
    "shared_requests shared_wavefronts bank_conflicts local_requests constant_requests barriers "
    "thread_instructions written_bytes tensor_work"
).split()


class MemoryWindow(ctypes.Structure):
    """One range of memory, as the C runtime sees it."""

    _fields_ = (
        ("bytes", ctypes.c_void_p),
        ("marks", ctypes.c_void_p),
        ("size", ctypes.c_uint64),
        ("name", ctypes.c_char_p),
        ("is_input", ctypes.c_uint32),
        ("is_shared", ctypes.c_uint32),
        ("stored_bytes", ctypes.c_uint64),
        ("watch", ctypes.c_void_p),
        ("is_mapped", ctypes.c_uint64),
    )


class LaunchState(ctypes.Structure):
    """The settings and the results of a launch, shared with the C runtime."""

    _fields_ = (
        ("entry", ctypes.c_void_p),
        ("windows", ctypes.POINTER(MemoryWindow)),
        ("window_count", ctypes.c_uint64),
        ("shared_layout", ctypes.c_char_p),
        *(
            (name, ctypes.c_uint32)
            for name in ("shared_span", "dynamic_shared", "total_shared", "sites", "basic_blocks", "unwritten")
        ),
        *((name, ctypes.c_uint32) for name in ("racing_reads", "continues", "signals", "lacked", "has_replicas")),
        ("grid", ctypes.c_uint32 * 3),
        ("block", ctypes.c_uint32 * 3),
        ("cluster", ctypes.c_uint32 * 3),
        ("is_explicit_cluster", ctypes.c_uint32),
        ("grid_workspace", ctypes.c_uint64),
        ("progress", CALLBACK),
        ("most_loops", ctypes.c_uint64),
        ("warp_visits", ctypes.c_void_p),
        ("counts", ctypes.c_uint64 * len(COUNTERS)),
        ("message", ctypes.c_char * 600),
    )


def _command(*flags: str) -> list[str]:
    compiler = shlex.split(os.environ.get("CC", "")) or [next(filter(shutil.which, ("gcc", "clang")), "cc")]
    # PTX rounds after each instruction, and its integers wrap.
    exact = ["-ffp-contract=off", "-fwrapv", "-fno-strict-aliasing", "-fno-math-errno"]
    native = ["-march=native"] if platform.machine() == "x86_64" else []
    return [
        *compiler,
        "-shared",
        "-fPIC",
        "-pipe",
        "-w",
        *exact,
        *native,
        f"-I{RUNTIME}",
        *flags,
        "-x",
        "c",
        "-",
        "-lm",
    ]


def _run(command: Sequence[str], text: str) -> str:
    try:
        done = subprocess.run(command, input=text, capture_output=True, text=True)
    except OSError as error:
        raise UnsupportedError(f"the emulator needs a C compiler, and cannot run {command[0]}: {error}") from None
    if done.returncode:
        raise UnsupportedError(f"the emulator's C does not compile: {done.stderr[:1000]}")
    return done.stdout


@functools.cache
def runtime() -> ctypes.CDLL:
    """It takes seconds to build, and every process that emulates needs it."""
    # As one unit, so that the hot paths inline. _FORTIFY_SOURCE forbids jumping to another stack.
    text = "".join(f'#include "{path.name}"\n' for path in sorted(RUNTIME.glob("*.c")))
    command = _command("-O2", "-U_FORTIFY_SOURCE", "-fvisibility=hidden")
    # The preprocessed text holds the sources, the compiler's version and the CPU's features.
    cache, key = FileCache(), hashlib.sha256(f"{command} {_run([*command, '-E', '-dD'], text)}".encode()).hexdigest()
    with tempfile.TemporaryDirectory() as folder:
        library = Path(folder, "runtime.so")
        if content := cache.get(key):
            library.write_bytes(content)
        else:
            _run([*command, "-o", str(library)], text)
            cache.put(key, library.read_bytes())
        return ctypes.CDLL(str(library), ctypes.RTLD_GLOBAL)


def load(text: str, optimise: bool) -> ctypes.CDLL:
    with _loading:  # threads must not each load a runtime of their own
        runtime()
    with tempfile.TemporaryDirectory() as folder:
        _run([*_command("-O1" if optimise else "-O0", "-fno-plt"), "-o", library := f"{folder}/emulated.so"], text)
        return ctypes.CDLL(library, ctypes.RTLD_LOCAL)

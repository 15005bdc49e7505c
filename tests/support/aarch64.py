"""Cross-compiles C for AArch64, and runs it under qemu."""

import functools
import subprocess
import tempfile
from pathlib import Path

import numpy as np

from tests.support import tools
from tests.support.project import KERNELS

COMPILER, EMULATOR = "aarch64-linux-gnu-gcc", ("qemu-aarch64", "-L", "/usr/aarch64-linux-gnu")


def require():
    tools.require(COMPILER, EMULATOR[0])


def compiled(text, *flags):
    """What the compiler writes."""
    with tempfile.TemporaryDirectory() as folder:
        command = [COMPILER, "-pipe", *flags, "-x", "c", "-", "-o", "output", "-lm"]
        subprocess.run(command, input=text, text=True, cwd=folder, check=True)
        return Path(folder, "output").read_bytes()


@functools.cache
def _caller():
    return compiled((KERNELS / "calls_on_files.c").read_text())


def call(text, flags, entry, arrays):
    """Returns the arrays as the function leaves them."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "kernel.so").write_bytes(compiled(text, *flags, "-shared", "-fPIC"))
        (folder / "main").write_bytes(_caller())
        (folder / "main").chmod(0o755)
        files = [folder / f"{at}.bin" for at in range(len(arrays))]
        for path, array in zip(files, arrays, strict=True):
            path.write_bytes(array.tobytes())
        subprocess.run([*EMULATOR, "./main", "./kernel.so", entry, *files], cwd=folder, check=True, timeout=120)
        return [np.fromfile(path, its.dtype).reshape(its.shape) for path, its in zip(files, arrays, strict=True)]

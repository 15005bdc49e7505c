"""Builds the real pycuda, and the two stand-in libraries that it and pynvml then load.

Run it with the folder to build in; `make install` does. Nothing is installed into the environment, so
only the tests that put this folder on their paths ever see a "GPU".
"""

import re
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

HERE = Path(__file__).parent
PYCUDA = "pycuda==2026.1"


def run(*command, **options):
    done = subprocess.run(list(map(str, command)), text=True, capture_output=True, **options)
    if done.returncode:
        sys.exit(f"{command[0]} failed:\n{done.stdout[-3000:]}{done.stderr[-3000:]}")
    return done.stdout


def join_sources(folder):
    """Makes one translation unit of many, so that the headers they share are parsed once."""
    parts = [path.rename(path.with_suffix(".part")) for path in sorted(folder.rglob("*.cpp"))]
    (folder / "joined.cpp").write_text("".join(f'#include "{part.relative_to(folder)}"\n' for part in parts))


def build_pycuda(folder, cuda_root):
    with tempfile.TemporaryDirectory() as temporary:
        work = Path(temporary)
        # A shared library may leave symbols undefined, so an empty libcuda is enough to link against.
        run("cc", "-shared", "-x", "c", "/dev/null", "-Wl,-soname,libcuda.so.1", "-o", work / "libcuda.so")
        pip = [sys.executable, "-m", "pip"]
        alone = ["--no-deps", "--no-build-isolation"]  # this environment has its setuptools and NumPy
        run(*pip, "download", *alone, "--no-binary", "pycuda", "--dest", work, PYCUDA)
        source = work / "source"
        source.mkdir()
        run("tar", "-xf", next(work.glob("pycuda-*.tar.gz")), "--strip-components=1", "-C", source)
        join_sources(source / "bpl-subset/bpl_subset/libs/python/src")
        settings = {
            "CUDA_ROOT": str(cuda_root),
            "CUDA_ENABLE_CURAND": False,
            "CUDADRV_LIB_DIR": [str(work)],
            "CXXFLAGS": ["-O0", "-g0", "-w"],
            "LDFLAGS": [f"-L{work}", "-Wl,--no-as-needed", "-lcuda"],
        }
        (source / "siteconf.py").write_text("".join(f"{key} = {value!r}\n" for key, value in settings.items()))
        run(*pip, "install", *alone, "--target", work / "built", source)
        shutil.move(work / "built" / "pycuda", folder / "pycuda")


def build_library(path, module, names):
    functions = "".join(f"FORWARD({name})\n" for name in sorted(set(names)))
    run(
        *("cc", "-shared", "-fPIC", "-O1", f"-I{sysconfig.get_path('include')}", f'-DMODULE="{module}"'),
        *(f"-Wl,-soname,{path.name}", "-include", HERE / "forward.h", "-x", "c", "-", "-o", path),
        input=functions,
    )


def main(folder):
    folder.mkdir(parents=True, exist_ok=True)
    packages = Path(sysconfig.get_path("purelib"))
    if not (folder / "pycuda").exists():
        build_pycuda(folder, packages / "nvidia" / "cu13")
    linked = re.findall(r"\bU (cu[A-Z]\w+)", run("nm", "-D", next((folder / "pycuda").glob("_driver*.so"))))
    for library, module, prefix, more in (
        ("libcuda.so.1", "standin_cuda", "cu", linked),
        ("libnvidia-ml.so.1", "standin_nvml", "nvml", []),
    ):
        defined = re.findall(rf"^def ({prefix}[A-Z]\w+)", (HERE / f"{module}.py").read_text(), re.MULTILINE)
        build_library(folder / library, module, [*defined, *more])


if __name__ == "__main__":
    main(Path(sys.argv[1]).absolute())

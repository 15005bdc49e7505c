"""Builds the two stand-in libraries and, where there is a C++ compiler with Python's headers, the real pycuda.

Run it with the folder to build in; `make install` does. Nothing is installed into the environment, so
only the tests that put this folder on their paths ever see a "GPU".
"""

import argparse
import re
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

HERE = Path(__file__).parent
PYCUDA = "pycuda==2026.1"
CC = next(filter(shutil.which, ("cc", "gcc", "clang")), "cc")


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
        run(CC, "-shared", "-x", "c", "/dev/null", "-Wl,-soname,libcuda.so.1", "-o", work / "libcuda.so")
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
        folder.mkdir(exist_ok=True)
        shutil.move(work / "built" / "pycuda", folder / "pycuda")


def build_library(path, module, names):
    functions = "".join(f"FORWARD({name})\n" for name in sorted(set(names)))
    run(
        *(CC, "-shared", "-fPIC", "-O1", f'-DMODULE="{module}"'),
        *(f"-Wl,-soname,{path.name}", "-include", HERE / "forward.h", "-x", "c", "-", "-o", path),
        input=functions,
    )


def can_build_pycuda():
    compilers = (sysconfig.get_config_var(name).split()[0] for name in ("CC", "CXX"))
    return all(map(shutil.which, compilers)) and Path(sysconfig.get_path("include"), "Python.h").exists()


def main(folder, wants_pycuda):
    folder.mkdir(parents=True, exist_ok=True)
    apart = folder / "with_pycuda"
    if wants_pycuda and can_build_pycuda() and not (apart / "pycuda").exists():
        build_pycuda(apart, Path(sysconfig.get_path("purelib"), "nvidia", "cu13"))
    symbols = "".join(run("nm", "-D", library) for library in apart.glob("pycuda/_driver*.so"))
    linked = re.findall(r"\bU (cu[A-Z]\w+)", symbols)
    for library, module, prefix, more in (
        ("libcuda.so.1", "standin_cuda", "cu", linked),
        ("libnvidia-ml.so.1", "standin_nvml", "nvml", []),
    ):
        sources = "".join(path.read_text() for path in HERE.glob("standin_*.py"))
        defined = re.findall(rf"^def ({prefix}[A-Z]\w+)", sources, re.MULTILINE)
        build_library(folder / library, module, [*defined, *more])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--pycuda", action=argparse.BooleanOptionalAction, default=True)
    options = parser.parse_args()
    main(options.folder.absolute(), options.pycuda)

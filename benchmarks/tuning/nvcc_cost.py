"""The CPU time of builds that need nvcc: the first of a file, and the other configs of its space.

Each case starts with an empty cache. `nvcc -c` is what compiling the file for each config would cost.
"""

import itertools
import os
import subprocess
from pathlib import Path
from typing import Annotated

import typer

from benchmarks import KERNELS
from benchmarks.measuring import new_folder, seconds
from benchmarks.report import Names, benchmark, targets
from farm.records.candidate import Candidate, Config
from farm.records.device import DeviceType
from farm.records.job import Build
from farm.spec.kernel import Kernel
from farm.spec.loading import load_kernel
from farm.spec.problem import Problem
from farm.targets.cuda import TARGET, toolkit
from farm.workers import sandboxed

_SOURCE = KERNELS / "whole_file.cu"
_HEADERS = {"std": "iostream", "cub": "cub/cub.cuh", "cutlass": "cutlass/gemm/device/gemm.h", "torch": "torch/all.h"}
_PARAMS = {"PER_THREAD": [4, 8, 12, 16, 20, 24, 28, 32], "BLOCK": [128, 64, 256, 512], "INNER_STEP": [1, 2]}


def _cpu_clock() -> float:
    return sum(os.times()[:4])


def _costs(kernel: Kernel, configs: list[Config]) -> list[float]:
    """Of each config in turn. It lists the values that differ from the default's."""
    os.environ["FARM_CACHE"] = str(new_folder())
    device_type = DeviceType(sandboxed.find_devices(TARGET, "sm_80")[0], sandboxed.identify_toolchain(TARGET))
    problem = Problem(kernel, kernel.shapes(None)[0])
    default = problem.space(device_type).default

    def build(config: Config) -> None:
        job = problem.build_job(Candidate.of({**default, **config}), device_type)
        if not isinstance(built := sandboxed.build(TARGET, job, new_folder()), Build):
            raise SystemExit(built.error)

    return [seconds(lambda: build(config), _cpu_clock) for config in configs]  # noqa: B023


def _own_case(name: str, includes: list[str]) -> None:
    flags = ["-std=c++20", "--expt-relaxed-constexpr", f"-DHEADER=<{_HEADERS[name]}>"]
    folders = [*includes, *map(str, toolkit.library_folders())]
    if "/" in _HEADERS[name] and name != "cub" and not any(Path(each, _HEADERS[name]).exists() for each in folders):
        print(f"{name}: its headers are not installed; give their folder with --include")
        return
    flags += [f"-Xcompiler=-idirafter{each}" for each in folders]
    array = {"dtype": "float32", "shape": [1 << 16]}
    args = [
        {"name": "y", "role": "out", **array},
        {"name": "x", **array},
        {"name": "n", "dtype": "int32", "value": 1 << 16},
    ]
    keys = {"name": name, "target": "cuda", "source": str(_SOURCE), "entry": "twice<PER_THREAD>", "args": args}
    launch = {"grid": "ceil_div(65536, BLOCK * PER_THREAD)", "block": "BLOCK"}
    kernel = load_kernel({**keys, "flags": flags, "params": _PARAMS, "launch": launch, "transforms": False})
    space: list[Config] = [
        {"PER_THREAD": each, "BLOCK": block} for each in _PARAMS["PER_THREAD"] for block in _PARAMS["BLOCK"]
    ]
    *costs, macro = _costs(kernel, [*space, {"INNER_STEP": 2}])
    command = [
        toolkit.nvcc().path,
        *flags,
        "-w",
        "-DINNER_STEP=1",
        "-arch=sm_80",
        "-c",
        _SOURCE,
        "-o",
        new_folder() / "k.o",
    ]
    plain = seconds(lambda: subprocess.run(list(map(str, command)), check=True), _cpu_clock)
    print(
        f"{name}: nvcc -c {plain:.1f} s; the first config {costs[0]:.1f} s, another launch {costs[1]:.2f} s, another "
        f"macro {macro:.1f} s; {len(space)} configs of 8 instantiations {sum(costs):.1f} s"
    )
    targets.at_most(f"{name}, the space over nvcc -c for each config", sum(costs) / len(space) / plain, 0.15)


def _spec_case(spec: Path) -> None:
    kernel = load_kernel(spec)
    changes = ({name: value} for name, values in kernel.spec.params.items() for value in values[1:])
    costs = _costs(kernel, [{}, *itertools.islice(changes, 3)])
    print(f"{spec.stem}: the default {costs[0]:.1f} s; then {', '.join(f'{each:.2f} s' for each in costs[1:])}")


@benchmark
def main(names: Names = None, include: Annotated[list[str] | None, typer.Option()] = None) -> None:
    """A name is std, cub, cutlass, torch, or the path of a spec. --include adds a folder of headers."""
    for name in names or _HEADERS:
        if name in _HEADERS:
            _own_case(name, [os.path.abspath(each) for each in include or ()])
        else:
            _spec_case(Path(name))

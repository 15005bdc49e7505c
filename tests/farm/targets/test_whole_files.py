"""Files that only nvcc builds, and libraries that stay on the node."""

import dataclasses
import os
import shutil

import pytest

from farm.records.candidate import Candidate
from farm.records.digest import file_digests
from farm.records.measurement import WorkerError
from farm.spec import includes
from farm.spec.loading import load_kernel
from farm.spec.problem import Problem
from farm.targets import TARGETS
from farm.targets.cuda import nvcc, nvcc_flags, nvrtc, toolkit
from farm.workers import sandboxed
from tests.support.gpu_model import gpu_model
from tests.support.project import DOUBLE_ARGS, KERNELS
from tests.support.rig import Rig

KEYS = {"target": "cuda", "shapes": [{"N": 256}], "transforms": False, "launch": {"grid": 2, "block": 128}}
TWICE = (
    "__global__ void twice(float *y, const float *x) { int i = blockIdx.x * 128 + threadIdx.x; y[i] = %s * x[i]; }\n"
)
HOST = "int main() { return cudaDeviceSynchronize(); }\n"


@pytest.fixture
def compiles(project, monkeypatch):
    """The compilers that have run, on a node with an empty cache."""
    monkeypatch.setenv("FARM_CACHE", str(project.folder / "cache"))
    ran = []
    for owner, function, name in ((nvrtc, "compile_to_ptx", "NVRTC"), (nvcc.Steps, "compile", "nvcc")):

        def noted(*arguments, name=name, real=getattr(owner, function)):  # noqa: B008
            ran.append(name)
            return real(*arguments)

        monkeypatch.setattr(owner, function, noted)
    return ran


@pytest.fixture
def build(project, compiles, tmp_path_factory):
    def build(source, config=None, **keys):
        project.write("own.cu", source)
        kernel, model = load_kernel(project.spec("own.cu", **KEYS | keys)), gpu_model()
        problem = Problem(kernel, kernel.shapes(None)[0])
        job = problem.build_job(Candidate.of(problem.space(model).default | (config or {})), model)
        return sandboxed.build(TARGETS["cuda"], job, tmp_path_factory.mktemp("build"))

    return build


def test_a_programs_kernels_of_every_kind_run_as_written(project):
    shutil.copy(KERNELS / "whole/program.cu", project.folder)
    # y = 3 x, then x, 2 x, -2 x, -4 x, 4 x and 2 x.
    entries = ["internal", "anonymous", "ops::mapped<ops::doubled>", "deduced<-1>", "overloaded", "deduced<-1>"]
    keys = KEYS | {
        "launch": None,
        "launches": [{"entry": entry, **KEYS["launch"]} for entry in [*entries, "overloaded"]],
        "args": [*DOUBLE_ARGS, {"name": "factor", "dtype": "float32", "shape": [1], "fill": 3, "symbol": True}],
        "flags": ["-O3 -std=c++17 --expt-relaxed-constexpr -Xcompiler -fPIC,-Wall -lcublas --threads 0 -ccbin g++"],
    }
    project.write("reference.py", "def twice(x, **_): return 2 * x")
    with Rig(project.spec("program.cu", **keys), emulate="sm_80") as rig:
        checked = rig.check(built := rig.build())
    assert checked.status == "ok", checked.error
    assert b"unassemblable" not in built.files["kernel.ptx"]
    assert built.resources["compiler"].startswith(f"nvcc {toolkit.dotted(toolkit.nvcc().version)}, g++ ")
    assert {str(toolkit.nvcc().path), "$PATH/g++"} <= built.reads.keys()


def test_another_host_compiler_on_the_path_makes_a_result_stale(project, monkeypatch):
    before = file_digests(["$PATH/gcc"])
    project.write("bin/gcc", "#!/bin/sh\n").chmod(0o755)
    monkeypatch.setenv("PATH", f"{project.folder / 'bin'}{os.pathsep}{os.environ['PATH']}")
    assert None is not before["$PATH/gcc"] != file_digests(["$PATH/gcc"])["$PATH/gcc"]


def test_configs_share_compiles_and_get_the_code_that_they_would_alone(build, compiles, project):
    source = "namespace { template <int F> " + TWICE % "F" + "}\n" + HOST
    keys = {"entry": "twice<F>", "params": {"F": [2, 3, 4], "GRID": [2, 1]}, "launch": {"grid": "GRID", "block": 128}}
    builds = [build(source, config, **keys) for config in ({}, {"GRID": 1}, {"F": 3}, {"F": 4}, {"F": 4, "GRID": 1})]
    assert compiles == ["NVRTC", "nvcc", "nvcc"]
    assert len({each.code for each in builds}) == 5
    assert builds[3].files["kernel.ptx"].count(b".entry") == 1
    shutil.rmtree(project.folder / "cache")
    assert build(source, {"F": 4}, **keys).code == builds[3].code


def test_a_file_that_nvrtc_builds_never_meets_nvcc(build, compiles):
    source, keys = 'static_assert(F < 3, "too large");\n' + TWICE % "F", {"params": {"F": [2, 3, 4]}}
    built, *failed = (build(source, {"F": each}, flags=["-lcublas", "-rdc true"], **keys) for each in (2, 3, 4))
    assert (built.reads, built.resources.get("compiler"), compiles) == ({}, None, ["NVRTC"] * 3)
    assert all("too large" in each.error for each in failed)


def test_another_kernel_that_does_not_assemble_does_not_matter(build):
    built = build('__global__ void other() { asm volatile("no.such;"); }\n' + TWICE % 2)
    assert b"other" not in built.files["kernel.ptx"]


@pytest.mark.parametrize(
    ("source", "keys", "shown", "not_shown"),
    [
        (HOST + TWICE % "oops", {}, 'own.cu(2): error: identifier "oops"', "cudaDeviceSynchronize"),
        ("float two() { return 2; }\n" + TWICE % "two() * oops", {}, '"oops" is undefined', "__host__"),
        ('#include "absent.h"\n' + TWICE % 2, {}, "Add the folder that has absent.h", "catastrophic"),
        (HOST + "template <int F> " + TWICE % "F", {}, "Give all of its template arguments", "kernelfarm"),
    ],
)
def test_the_clearer_compiler_tells_the_error(build, source, keys, shown, not_shown):
    failure = build(source, **keys)
    assert failure.status == "compile_error"
    assert shown in failure.error
    assert not_shown not in failure.error


def test_what_a_node_lacks_is_no_failure_of_the_candidate(build, monkeypatch):
    with pytest.raises(WorkerError, match="install nvidia-cufft"):
        build("#include <cufft_absent.h>\n" + TWICE % 2)
    with pytest.raises(WorkerError, match="needs a host compiler"):
        build(HOST + TWICE % 2, flags=["-ccbin /absent/g++"])
    chosen = toolkit.toolkit()
    older = dataclasses.replace(chosen, ptxas=dataclasses.replace(chosen.ptxas, version=(12, 0, 1)))
    with monkeypatch.context() as patch:
        patch.setattr(toolkit, "toolkit", lambda: older)
        with pytest.raises(WorkerError, match="CUDA 12's wheels have none"):
            toolkit.nvcc.__wrapped__()


def test_a_large_library_stays_in_place_and_sees_only_the_macros_that_it_tests(build, project, monkeypatch):
    monkeypatch.setattr(includes, "LIBRARY_FILES", 1)
    project.write(
        "lib/big/all.h", '#pragma once\n#include "more.h"\n#include <small.h>\ntemplate <int F> struct Of {};\n'
    )
    project.write("lib/big/more.h", "#ifndef MODE\n#define MODE 0\n#endif\nconstexpr int mode = MODE;\n")
    small = project.write("other/small.h", "#pragma once\nconstexpr int one = 1;\n")
    project.write("own.h", "#include <small.h>\n")
    source = '#define BIG <big/all.h>\n#include BIG\n#include <big/all.h>\n#include "own.h"\n'
    source += "static_assert(mode == MODE && mode == 7);\n" + TWICE % "F * one"
    keys = {"params": {"F": [2], "MODE": [7]}, "flags": ["-Ilib", "-isystem other"]}
    built = build(source, **keys)
    assert {name for name in built.files if name.endswith(".h")} == {"_own.h"}
    assert str(small) in built.reads
    version = load_kernel(project.folder / "spec.toml").version
    small.write_text("constexpr int one = 3;\n")
    assert load_kernel(project.folder / "spec.toml").version != version


def test_headers_that_travel_keep_the_preprocessors_rules(build, project):
    project.write("a/wrapped.h", "#include_next <wrapped.h>\ntemplate <int F> struct Of {};\n")
    project.write("b/wrapped.h", "#ifndef AGAIN\n#define AGAIN\n#include __FILE__\n#else\nenum { one = 1 };\n#endif\n")
    built = build("#include <wrapped.h>\n" + TWICE % "F * one", params={"F": [2]}, flags=["-Ia", "-Ib"])
    assert built.code == build(TWICE % 2).code


def test_host_code_and_other_kernels_are_not_compiled_and_lines_keep_their_numbers(build, compiles):
    source = """#include <cstddef>
        struct Host { int a; void (*call)(void *){nullptr}; Host() : a(1) { static_assert(sizeof(a) == 0, "}"); } };
        struct Two { int a, b; constexpr Two() : a{'{'}, b(2) {} };
        __global__ void other() { static_assert(UNUSED == 0); }
        int main() { return cudaDeviceSynchronize() + R"(})"[1'0 - 1'0]; }
        constexpr int two = Two().b;
        """
    builds = [build(source + TWICE % "two", {"UNUSED": each}, params={"UNUSED": [1, 2]}) for each in (1, 2)]
    assert compiles == ["NVRTC", "nvcc"]
    assert builds[0].code == builds[1].code == build(TWICE % 2).code
    assert build(source + TWICE % "oops", params={"UNUSED": [1]}).error.startswith("own.cu(7): error")


def test_a_device_function_that_looks_like_a_hosts_is_compiled_after_all(build):
    source = "struct Two { __device__ static float get(); };\nfloat Two::get() { return 2; }\n" + HOST
    assert build(source + TWICE % "Two::get()").code == build(TWICE % 2).code


def test_cubs_umbrella_header_takes_macros_that_are_named_like_its_own_parameters(project):
    source = """#include <cub/cub.cuh>
        __global__ void twice(float *y, const float *x) {
            using Load = cub::BlockLoad<float, BLOCK_THREADS, N / BLOCK_THREADS, cub::BLOCK_LOAD_TRANSPOSE>;
            __shared__ Load::TempStorage storage;
            float items[N / BLOCK_THREADS];
            Load(storage).Load(x, items);
            for (int i = 0; i < N / BLOCK_THREADS; i++) y[threadIdx.x * (N / BLOCK_THREADS) + i] = 2 * items[i];
        }"""
    project.write("own.cu", source)
    keys = {"params": {"BLOCK_THREADS": [64]}, "launch": {"grid": 1, "block": "BLOCK_THREADS"}}
    with Rig(project.spec("own.cu", **KEYS | keys), emulate="sm_80") as rig:
        checked = rig.check(rig.build())
    assert checked.status == "ok", checked.error


def test_flags_go_to_the_compiler_that_has_a_use_for_them():
    words = (
        "-O3 -c -o a.o -lineinfo -lcublas -L/opt -t 4 -Xlinker -rpath -rdc true --extended-lambda -Xcompiler -DA -DB"
    )
    flags = nvcc_flags.parse(words.split())
    assert flags.nvrtc == ["-lineinfo", "-rdc=true", "-DB"]
    assert flags.nvcc == ["-lineinfo", "-rdc=true", "--extended-lambda", "-Xcompiler", "-DA", "-DB"]

"""NVRTC and ptxas, which need no GPU."""

import asyncio
import re
import subprocess
from types import SimpleNamespace

import pytest

from farm.records.candidate import Candidate
from farm.records.measurement import CandidateError
from farm.spec.loading import load_kernel
from farm.spec.problem import Problem
from farm.targets import TARGETS
from farm.targets.cuda import nvrtc, toolkit
from farm.targets.cuda import toolchain as cuda_toolchain
from farm.tuning.measurer import Measurer
from farm.workers.executors.messages import Done
from tests import corpus
from tests.support.gpu_model import gpu_model
from tests.support.project import DOUBLE_ARGS, ROOT

LAUNCH = {"grid": ["ceil_div(N, 128)"], "block": [128]}
BODY = "(float *y, const float *x) { int i = blockIdx.x * 128 + threadIdx.x; if (i < N) y[i] = 2 * x[i]; }"


def build_spec(spec, folder, arch="sm_86", shape=None, **config):
    kernel, model = load_kernel(spec), gpu_model(arch)
    problem = Problem(kernel, kernel.shapes(shape)[0])
    job = problem.build_job(Candidate.of(problem.space(model).default | config), model)
    folder.mkdir(exist_ok=True)
    return TARGETS[kernel.spec.target].toolchain().build(job, folder)


@pytest.fixture
def build(project):
    def build(source, target="cuda", config=None, arch="sm_86", **keys):
        project.write("own.src", source)
        spec = project.spec("own.src", target=target, **{"launch": LAUNCH} | keys)
        return build_spec(spec, project.folder / "build", arch, **(config or {}))

    return build


@pytest.mark.parametrize(
    ("source", "entry", "function"),
    [
        ('extern "C" __global__ void twice' + BODY, "twice", "twice"),
        ("__global__ void twice" + BODY, "twice", "_Z5twicePfPKf"),
        ("namespace a { __global__ void twice" + BODY + "}", "a::twice", "_ZN1a5twiceEPfPKf"),
        ("template <int> __global__ void twice" + BODY, "twice<TILE>", "_Z5twiceILi8EEvPfPKf"),
    ],
)
def test_finds_the_entry_however_it_is_declared(build, source, entry, function):
    (launch,) = build(source, entry=entry, params={"TILE": [8]}).launches
    assert (launch.function, launch.arguments, launch.geometry.grid) == (function, ("y", "x"), (8, 1, 1))


@pytest.mark.parametrize("arch", ["sm_75", "sm_90", "sm_120"])
def test_the_build_command_gives_the_same_cubin(build, project, arch):
    built = build("__global__ void twice" + BODY, arch=arch)
    project.write("again/kernel.ptx", built.files["kernel.ptx"])
    path = {"PATH": str(toolkit.tool("ptxas").parent)}
    subprocess.run(
        built.command.replace("ptxas", "ptxas -v"), shell=True, cwd=project.folder / "again", env=path, check=True
    )
    assert (project.folder / "again/kernel.cubin").read_bytes() == built.files["kernel.cubin"]


def test_takes_source_and_flags_written_for_nvcc(build):
    headers = "stdint.h stdio.h math.h cstdint float.h cuda_runtime.h cuda_fp16.h cuda_bf16.h"
    source = "".join(f"#include <{name}>\n" for name in headers.split())
    source += "float least(uint32_t) { return -FLT_MAX + __half2float(__float2half(sqrtf(INFINITY))); }\n"
    flags = ["-O3", "--use_fast_math", "-std=c++17", "-Xptxas", "-O2", "-maxrregcount=32", "-Xcompiler", "-fPIC"]
    assert (
        "-O2 --maxrregcount=32"
        in build(source + "__global__ void twice" + BODY, flags=flags, macro_prefix="", shapes=[{"N": 9}]).command
    )


def test_a_macro_prefix_makes_room_for_cub(build):
    source = "#include <stdint.h>\n#include <cub/warp/warp_reduce.cuh>\n__global__ void twice" + BODY.replace(
        "N", "P_N"
    )
    assert build(source, macro_prefix="P_").resources["registers"] > 0


def test_reports_the_entrys_own_resources(build):
    source = """
        __global__ void other(float *y) { __shared__ float s[999]; s[threadIdx.x] = *y; __syncthreads(); *y = s[1]; }
        __global__ void twice(float *y, const float *x) {
            __shared__ float s[256];
            float kept[64];
            for (int i = 0; i < 64; i++) kept[i] = x[i * threadIdx.x];
            s[threadIdx.x] = kept[0];
            __syncthreads();
            for (int i = 0; i < 64; i++) y[i] = kept[i] * s[i];
        }"""
    roomy, tight = build(source).resources, build(source, flags=["-maxrregcount=24"]).resources
    assert roomy["shared_bytes"] == tight["shared_bytes"] == 1024
    assert tight["registers"] <= 24 < roomy["registers"]
    assert roomy["spill_store_bytes"] == 0 < tight["spill_store_bytes"]


def test_code_follows_the_machine_code_and_the_launch(build):
    keys = {"params": {"UNUSED": [0, 1], "BLOCKS": [8, 9], "F": [2, 3]}, "launch": {"grid": "BLOCKS", "block": 128}}
    source = "__global__ void twice" + BODY.replace("2 *", "F *")
    codes = [build(source, config=config, **keys).code for config in ({}, {"UNUSED": 1}, {"BLOCKS": 9}, {"F": 3})]
    assert codes[0] == codes[1]
    assert len(set(codes)) == 3


@pytest.mark.parametrize(
    ("source", "args", "status", "cause"),
    [
        ("\n__global__ void twice() { oops; }", DOUBLE_ARGS, "compile_error", r"own.src\(2\): error"),
        ("__global__ void twice(float *y) {}", DOUBLE_ARGS, "launch_error", "takes 1 arguments; `args` passes 2"),
        (
            "__global__ void twice(float *y, int x) {}",
            DOUBLE_ARGS,
            "launch_error",
            r"x as \.u32; `args` passes a pointer",
        ),
        (
            "__global__ void twice(float *y, float n) {}",
            [DOUBLE_ARGS[0], {"name": "n", "dtype": "int32", "value": 1}],
            "launch_error",
            r"n as \.f32; `args` passes int32",
        ),
    ],
)
def test_failures(build, source, args, status, cause):
    with pytest.raises(CandidateError, match=cause) as failure:
        build(source, args=args)
    assert failure.value.status == status


PTX = """// Macros reach PTX too, but not the x of %tid.x.
.version 8.0
.target sm_75
.address_size 64
.visible .entry twice(.param .u64 out, .param .u64 in)
{
    .reg .u32 %r;
    .reg .u64 %p;
    ld.param.u64 %p, [out];
    mov.u32 %r, %tid.x;
#if x > 1
    add.u32 %r, %r, x;
#else
    oops;
#endif
    st.global.u32 [%p], %r;
}
"""


def test_ptx_is_preprocessed(build):
    ptx = build(PTX, "ptx", params={"x": [7]}).files["kernel.ptx"].decode()
    assert "add.u32 %r, %r, 7;" in ptx
    assert "%tid.x" in ptx
    with pytest.raises(CandidateError, match="line 14"):
        build(PTX, "ptx", params={"x": [1]})


SPECIFIC = {
    "sm_90": "wgmma.fence.sync.aligned;",
    "sm_100": "tcgen05.fence::before_thread_sync;",
    "sm_120": "setmaxnreg.dec.sync.aligned.u32 32;",
}


def targets_of(built):
    """Of its PTX, and of its cubin."""
    return re.search(r"\.target (\w+)", built.files["kernel.ptx"].decode())[1], built.command.split()[1][6:]


@pytest.mark.parametrize("arch", SPECIFIC)
def test_only_a_kernel_that_needs_the_a_variant_gets_it(build, arch):
    needy = "__global__ void twice" + BODY.replace("{", f'{{ asm volatile("{SPECIFIC[arch]}");', 1)
    assert targets_of(build(needy, arch=arch)) == (f"{arch}a", f"{arch}a")
    assert targets_of(build("__global__ void twice" + BODY, arch=arch)) == (arch, arch)


def test_ptx_may_ask_for_the_a_variant(build):
    source = PTX.replace("sm_75", "sm_90a").replace("oops;", SPECIFIC["sm_90"])
    assert targets_of(build(source, "ptx", arch="sm_90", params={"x": [1]})) == ("sm_90a", "sm_90a")


@pytest.mark.parametrize(
    ("flags", "arch", "targets"),
    [
        ("-arch=sm_90a", "sm_90", ("sm_90a", "sm_90a")),
        ("-arch sm_90a", "sm_100", ("sm_90", "sm_100")),
        ("-arch=sm_80", "sm_86", ("sm_80", "sm_80")),
        ("--gpu-architecture=sm_80", "sm_90", ("sm_80", "sm_90")),
        ("-arch=native", "sm_89", ("sm_89", "sm_89")),
        ("-arch=compute_75 -code=sm_75,sm_86", "sm_89", ("sm_75", "sm_86")),
        ("-gencode arch=compute_80,code=sm_80 -gencode=arch=compute_90a,code=sm_90a", "sm_90", ("sm_90a", "sm_90a")),
        ("-gencode arch=compute_80,code=[sm_80,compute_80]", "sm_120", ("sm_80", "sm_120")),
        ("-gencode arch=compute_100f,code=sm_100f", "sm_103", ("sm_100f", "sm_100f")),
    ],
)
def test_architecture_flags_give_what_the_driver_would_pick_from_nvccs_output(build, flags, arch, targets):
    assert targets_of(build("__global__ void twice" + BODY, arch=arch, flags=[flags])) == targets


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("-gencode arch=compute_90a,code=sm_90a", "build for sm_90a, and none of that runs on sm_86"),
        ("-arch=ampere", "'ampere' is not an architecture"),
        ("-gencode sm_86", "-gencode takes"),
    ],
)
def test_architecture_flags_that_cannot_work(build, flags, cause):
    with pytest.raises(CandidateError, match=cause):
        build("__global__ void twice" + BODY, flags=[flags])


def test_a_configs_ptx_is_compiled_once_for_its_transform_sequences(project, monkeypatch):
    kernel, model = load_kernel(ROOT / "configs/tiles/gemm_tile.toml"), gpu_model()
    problem, compiled, compile_to_ptx = (
        Problem(kernel, kernel.shapes({"M": 4, "N": 4, "K": 4})[0]),
        [],
        nvrtc.compile_to_ptx,
    )
    monkeypatch.setattr(nvrtc, "compile_to_ptx", lambda *arguments: compiled.append(1) or compile_to_ptx(*arguments))

    async def run(_, job, kernel):
        await asyncio.sleep(0)
        return Done(0, cuda_toolchain.build(job, project.folder), 0)

    async def build_all(measurer):
        return await asyncio.gather(*map(measurer.build, candidates))

    candidates = [Candidate.of({}, names) for names in (("vec_ld",), (), ("vec_st", "cache_cg"))]
    builds = asyncio.run(build_all(Measurer(SimpleNamespace(run=run), problem, model, None)))
    assert len(compiled) == 1
    assert builds == [cuda_toolchain.build(problem.build_job(each, model), project.folder) for each in candidates]


def test_the_farms_own_kernels_assemble():
    assert corpus.assemble((ROOT / "farm/targets/cuda/check_kernels.ptx").read_text(), "sm_75")


class TestToolkit:
    """Of made-up wheels and toolkits, whose ptxas only tells its version."""

    @pytest.fixture
    def choose(self, project, monkeypatch):
        def choose(driver, **roots):
            for name, (assembler, compiler) in roots.items():
                if assembler:
                    project.write(f"{name}/bin/ptxas", f"#!/bin/sh\necho release, V{assembler}").chmod(0o755)
                for library in [f"libnvrtc.so.{compiler[:2]}", f"libnvrtc-builtins.so.{compiler}"] if compiler else []:
                    project.write(f"{name}/lib/{library}", "")
            monkeypatch.setattr(toolkit, "_roots", lambda: [project.folder / name for name in roots])
            monkeypatch.setattr(toolkit, "supported_cuda", lambda: driver)
            chosen = toolkit.toolkit.__wrapped__()
            return chosen.ptxas.root.name, chosen.nvrtc and chosen.nvrtc.root.name

        return choose

    def test_nvrtc_from_torchs_wheel_goes_with_the_ptxas_that_is_there(self, choose):
        assert choose(13000, wheel=(None, "13.0"), system=("13.0.88", None)) == ("system", "wheel")

    def test_a_ptxas_that_is_older_than_nvrtc_is_passed_over(self, choose):
        assert choose(13000, wheel=("13.0.88", "13.2"), system=("13.2.1", None)) == ("system", "wheel")

    @pytest.mark.parametrize(("driver", "root"), [(12040, "old"), (13000, "new"), (0, "new")])
    def test_the_driver_decides_between_major_versions(self, choose, driver, root):
        assert choose(driver, new=("13.0.88", "13.0"), old=("12.9.1", "12.9")) == (root, root)

    def test_a_gpu_that_is_newer_than_the_compilers_is_named(self):
        device = gpu_model("sm_120").device
        assert "needs CUDA 12.8" in toolkit.objection("NVRTC 12.6, ptxas 12.9.1", device)
        assert toolkit.objection("NVRTC 12.8, ptxas 12.9.1", device) is None

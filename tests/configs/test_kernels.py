"""The shipped kernels are right at awkward shapes, for any config."""

import json
import random
import re
import shutil
import subprocess

import pytest

from tests.support import tools
from tests.support.project import ROOT
from tests.support.rig import Rig
from tests.support.specs import convolution_spec

CONFIGS = ROOT / "configs"


def variant(tmp_path, name, *changes):
    spec = shutil.copytree(CONFIGS, tmp_path / "configs") / f"{name}.toml"
    text = spec.read_text()
    for old, new in changes:
        assert old in text
        text = text.replace(old, new)
    spec.write_text(text)
    return spec


def check_some_configs(spec, shape, count=2, environment=None, emulate=None):
    with Rig(spec, shape, environment, emulate) as rig:
        generator = random.Random(repr(shape))
        for config in [rig.space.default, *(rig.space.sample(generator) for _ in range(count))]:
            build = rig.build(**config)
            assert not getattr(build, "error", None), build.error
            measurement = rig.check(build)
            assert measurement.status == "ok", (config, measurement.error)


@pytest.mark.parametrize("sizes", [(1, 1, 1), (1, 67, 300), (97, 1, 5), (64, 64, 64), (301, 263, 1031), (530, 2100, 7)])
def test_sgemm(sizes):
    check_some_configs(CONFIGS / "sgemm.toml", dict(zip("MNK", sizes, strict=True)))


@pytest.mark.parametrize("sizes", [(1, 1, 1), (301, 67, 130), (45, 263, 130)])
def test_sgemm_on_two_threads(tmp_path, sizes):
    check_some_configs(variant(tmp_path, "sgemm", ("threads = 1", "threads = 2")), dict(zip("MNK", sizes, strict=True)))


@pytest.mark.parametrize("lanes", [4, 16])
def test_sgemm_with_other_vector_widths(tmp_path, lanes):
    spec = variant(tmp_path, "sgemm", ('"-O2"', f'"-O2", "-DLANES={lanes}"'))
    check_some_configs(spec, {"M": 45, "N": 203, "K": 130}, count=2)


def test_sgemm_with_clang():
    tools.require("clang")
    check_some_configs(CONFIGS / "sgemm.toml", {"M": 45, "N": 203, "K": 130}, 2, {"CC": "clang"})


@pytest.mark.parametrize(
    ("arch", "register", "rows", "vectors"), [("znver3", "ymm", 6, 2), ("skylake-avx512", "zmm", 6, 4)]
)
def test_sgemms_inner_loop_is_fused_multiply_adds_in_registers(arch, register, rows, vectors):
    tools.require("gcc")
    macros = f"MR={rows} NV={vectors} KC=256 NC=256 MC=512 UNROLL=1 PACK_A=1 AHEAD=0 M=1024 N=1024 K=1024".split()
    command = ["gcc", "-O2", f"-march={arch}", "-S", "-o-", *(f"-D{macro}" for macro in macros), CONFIGS / "sgemm.c"]
    done = subprocess.run(command, capture_output=True, text=True)
    if "bad value" in done.stderr or "unknown value" in done.stderr:
        pytest.skip(f"this gcc does not know {arch}")
    loop = max(re.split(r"\n\.L\w+:|\n\tj\w+\t.*", done.stdout), key=lambda block: block.count("vfmadd"))
    assert len(re.findall(rf"vfmadd\d+ps\t%{register}", loop)) == rows * vectors
    assert "%rsp" not in loop


@pytest.mark.parametrize("sizes", [(1, 1), (9, 4099), (64, 512)])
def test_stencil(sizes):
    check_some_configs(CONFIGS / "stencil.toml", dict(zip("HW", sizes, strict=True)))


@pytest.mark.parametrize(
    ("name", "shape"),
    [
        ("sgemm_cuda", {"M": 256, "N": 256, "K": 64}),
        ("sgemm_cuda", {"M": 67, "N": 131, "K": 35}),
        ("sgemm_cuda", {"M": 1, "N": 260, "K": 4}),
        ("reduce_cuda", {"N": 3}),
        ("reduce_cuda", {"N": 100_003}),
        ("stencil_cuda", {"H": 37, "W": 259}),
    ],
)
def test_cuda_kernels_on_the_emulator(name, shape):
    check_some_configs(CONFIGS / f"{name}.toml", shape, count=1, emulate="sm_86")


@pytest.mark.parametrize("name", ["gemm", "gemv", "transpose", "filter"])
def test_tiles_on_the_emulator(name):
    with Rig(CONFIGS / "tiles" / f"{name}_tile.toml", emulate="sm_89") as rig:
        assert rig.trial("vec_ld", "vec_st").time_ms < rig.trial().time_ms


def test_the_shared_convolution_on_the_emulator(tmp_path):
    if not (shared := ROOT.parent / "shared").is_dir():
        pytest.skip("the Benchmark Hub's convolution is not beside the checkout, in ../shared")
    with Rig(convolution_spec(shared, tmp_path), emulate="sm_80") as rig:
        measurement = rig.trial(block_size_x=48, block_size_y=4, tile_size_y=3)
    assert (measurement.status, measurement.conditions["blocks_run"]) == ("ok", 9)
    assert "of block (85,0,0): reads shared memory" in measurement.conditions["harmless_read"]  # beyond the edge


def test_the_mixture_of_experts_gives_a_table(project):
    pytest.importorskip("triton")
    where = ("--device", "emulator:sm_80", "--shape", "M=19,E=2,K=24,N=8")
    (result,) = project.json("tune", CONFIGS / "python" / "moe.toml", *where, "--trials", 1)
    done = project.farm("export", "moe", "--table", "M", "--to", "moe.json")
    assert json.loads((project.folder / "moe.json").read_text()) == {"19": result["config"]}
    assert "estimates, and not measured" in done.stderr

"""Generated wgmma kernels as a user meets them: tuned, exported, and within a compiled model."""

import sys

import numpy as np

import farm
from farm.targets.cuda import toolchain
from farm.workers.cache import keep_build
from ptxopt.file_cache import FileCache
from tests.support import networks, standin
from tests.support.project import toml

H100 = "Stand-in H100:sm_90"
RUN = "import farm, numpy as np; np.save('y.npy', farm.load('out')(*np.load('given.npz').values()))"


def run_on(project, gpu, **environment):
    project.farm("-c", RUN, program=[sys.executable], env=standin.environment(gpu, **environment))
    return np.load(project.folder / "y.npy")


def test_a_tf32_product_is_tuned_within_its_own_tolerance_and_exported(project, farm_here):
    keys = {"name": "product", "op": "matmul", "tf32": True, "shapes": [{"M": 70, "N": 24, "K": 72}]}
    assert "only cuda kernels take it" in farm_here(
        "tune", project.write("c.toml", toml(keys | {"target": "c"})), status=2
    )
    spec = project.write("spec.toml", toml(keys | {"target": "cuda", "transforms": False}))
    farm.tune(spec, trials=1, seed=0, device="emulator:sm_90", db=project.folder / "farm.db")
    farm_here("export", "product", "--to", "out", "--force")
    assert b".tf32.tf32" in (project.folder / "out/kernel.ptx").read_bytes()
    np.savez(project.folder / "given.npz", a := networks.normal(70, 72), b := networks.normal(72, 24))
    assert 1e-5 < np.abs(run_on(project, H100) - a @ b).max() < 0.05


def test_a_model_for_sm_90_runs_wgmma_there_and_mma_on_a_later_gpu(project, farm_here, monkeypatch):
    def kept(job, folder, build=toolchain.build):
        """The stand-in runs only the cubins that it finds in the cache of builds."""
        keep_build(FileCache(), job, built := build(job, folder))
        return built

    monkeypatch.setattr(toolchain, "build", kept)
    net, generator = networks.Net(), np.random.default_rng(0)
    x, w = (generator.integers(-3, 4, shape).astype(np.float16) for shape in ((40, 48), (48, 24)))
    path = net.save(
        project.folder / "net.onnx", net.op("Relu", net.op("MatMul", net.input("x", x.shape, "float16"), w))
    )
    farm_here("compile", path, "--to", "out", "--target", "cuda", "--device", "emulator:sm_90")
    np.savez(project.folder / "given.npz", x)
    for gpu, is_portable in ((H100, False), ("Stand-in 5090:sm_120", True)):
        log = project.write("calls.log", "")
        np.testing.assert_array_equal(run_on(project, gpu, STANDIN_LOG=log), np.maximum(x @ w, 0))
        (launch,) = (line for line in log.read_text().splitlines() if "launch" in line and "product" in line)
        assert ("portable" in launch) == is_portable

"""`farm compile --cpu`. qemu stands in for the CPUs that this one is not."""

import platform
import shutil
import subprocess

import numpy as np
import pytest

import farm
from farm.models.compiling import compile_model
from farm.models.cpus import LEVELS, levels_named
from farm.models.options import CompileOptions
from farm.workers import host_cpu
from tests.support import aarch64, networks, tools
from tests.support.networks import Net, normal, require_agreement
from tests.support.project import KERNELS

pytestmark = pytest.mark.skipif(platform.machine() != "x86_64", reason="it emulates the other CPUs on x86-64")


def compiled(path, *cpus, **choices):
    options = CompileOptions(path, path.with_name("out"), cpus=levels_named(cpus), db=f"{path}.db", **choices)
    return compile_model(options, lambda _: None)[0]


def run_in_c(compiler, emulator, out, x, output_bytes):
    if not (main := out.with_name("main")).exists():
        subprocess.run([compiler, KERNELS / "runs_model.c", "-I", out, out / "model.so", "-o", main], check=True)
    command = [*emulator, main, out / "weights.bin", str(output_bytes)]
    done = subprocess.run(command, input=x.tobytes(), capture_output=True, timeout=120)
    return np.frombuffer(done.stdout, np.float32), done.stderr.decode().splitlines()[-1]


@pytest.fixture(scope="module")
def several(module_project):
    """With a function in C, which all the CPUs share."""
    net, folder = Net(), module_project.folder
    dense = net.op("Relu", net.dense(net.input("x", [3, 40]), 40, 70))
    plain = net.save(folder / "plain.onnx", dense)
    path = net.save(folder / "net.onnx", net.op("Shift", dense, domain="own", by=0, gain=1.0))
    options = ["--cpu", "x86-64-v2, X86_64_V4", "--cpu", "x86-64-v3", "--custom", KERNELS / "custom/operators.py"]
    manifest = module_project.json("compile", path, "--to", "out", *options)
    return plain, folder / "out", manifest


def test_each_cpu_has_its_own_code_and_the_best_that_fits_is_picked(several):
    plain, out, manifest = several
    assert list(manifest["targets"]) == ["c:x86-64-v4", "c:x86-64-v3", "c:x86-64-v2"]
    assert "f32x16" in next(out.glob("c/x86-64-v4/product*.c")).read_text()
    fitting = [name for name, its in manifest["targets"].items() if not host_cpu.lacking(its["arch"])]
    assert farm.load(out).target == farm.load(out, target="c").target == fitting[0]
    for name in manifest["targets"]:
        if name in fitting:
            require_agreement(plain, {"x": (x := normal(3, 40))}, farm.load(out, target=name)(x))
        else:
            with pytest.raises(farm.FarmError, match="this CPU lacks"):
                farm.load(out, target=name)


@pytest.mark.parametrize(
    ("cpu", "said"),
    [("Haswell", "c:x86-64-v3"), ("Haswell,-bmi2", "c:x86-64-v2"), ("Nehalem", "c:x86-64-v2"), ("core2duo", None)],
)
def test_an_older_cpu_gets_older_code_or_an_error(several, cpu, said):
    tools.require("cc", "qemu-x86_64")
    plain, out, _ = several
    y, last_line = run_in_c("cc", ["qemu-x86_64", "-cpu", cpu], out, x := normal(3, 40), 3 * 70 * 4)
    if said:
        assert last_line == said
        require_agreement(plain, {"x": x}, y.reshape(3, 70))
    else:
        assert "c:x86-64-v2: this CPU lacks sse4.2" in last_line


def test_a_network_runs_on_aarch64_on_two_threads(tmp_path):
    aarch64.require()
    path = networks.residual_network(tmp_path / "net.onnx", widths=[8], blocks=1, size=8)
    compiled(path, "aarch64", threads=2)
    y, target = run_in_c(aarch64.COMPILER, aarch64.EMULATOR, tmp_path / "out", x := normal(1, 3, 8, 8), 40)
    assert target == "c:aarch64"
    require_agreement(path, {"image": x}, y.reshape(1, 10))
    with pytest.raises(farm.FarmError, match="compiled for aarch64, and this is x86_64"):
        farm.load(tmp_path / "out")


def test_int8_is_built_again_and_runs_on_aarch64(tmp_path):
    aarch64.require()
    net = Net()
    path = net.save(tmp_path / "net.onnx", net.dense(net.input("x", ["N", 64]), 64, 20))
    np.save(tmp_path / "samples.npy", samples := normal(16, 64))
    manifest = compiled(path, "aarch64", calibration=tmp_path / "samples.npy", batches=(1,))
    assert manifest["int8"]["products"] == 1
    (out := shutil.move(tmp_path / "out", tmp_path / "moved")).joinpath("model.so").unlink()
    subprocess.run(manifest["build_command"], shell=True, cwd=out, check=True)
    y, _ = run_in_c(aarch64.COMPILER, aarch64.EMULATOR, out, samples[:1], 80)
    require_agreement(path, {"x": samples[:1]}, y.reshape(1, 20), 0.03)


def test_only_the_level_with_this_cpus_vectors_is_tuned(project):
    net = Net()
    path = net.save(project.folder / "net.onnx", net.dense(net.input("x", [8, 32]), 32, 48))
    own = next(name for name, level in LEVELS.items() if not host_cpu.lacking(level.arch))
    other = "x86-64-v3" if own in ("x86-64", "x86-64-v2") else "x86-64"
    manifest = project.json("compile", path, "--to", "out", "--cpu", f"{own},{other}", "--trials", 1)
    tuned = {name: any(step["tuned"] for step in its["steps"]) for name, its in manifest["targets"].items()}
    assert tuned == {f"c:{own}": True, f"c:{other}": False}


@pytest.mark.parametrize(
    ("cpus", "cause"),
    [("x86-64-v5", "'x86-64-v5' is not a CPU"), ("aarch64,x86-64-v3", "both x86-64-v3 and aarch64")],
)
def test_bad_lists_are_refused(farm_here, cpus, cause):
    assert cause in farm_here("compile", "net.onnx", "--to", "out", "--cpu", cpus, status=2)


def test_a_missing_cross_compiler_is_named(farm_here, monkeypatch):
    monkeypatch.setattr(shutil, "which", lambda name: None if "aarch64" in name else name)
    error = farm_here("compile", "net.onnx", "--to", "out", "--cpu", "aarch64", status=2)
    assert "needs aarch64-linux-gnu-gcc; install it (on Debian, gcc-aarch64-linux-gnu)" in error


def quantized_network(path, rows):
    """With 8-bit and 4-bit weights. They are unsigned, since with signed ones ONNX Runtime saturates on AVX2."""
    net = Net()
    x, weights = net.input("x", [1, rows, 64]), net.random.integers(0, 256, (64, 24)).astype(np.uint8)
    levels = net.op("QuantizeLinear", x, 0.125, np.uint8(128))
    sums = net.op("Cast", net.op("MatMulInteger", levels, weights, np.uint8(128), np.uint8(128)), to=1)
    packed, scales = net.random.integers(0, 256, (24, 2, 16)).astype(np.uint8), net.weights(48, mean=8)
    narrow = net.op("MatMulNBits", x, packed, scales, domain="com.microsoft", K=64, N=24, bits=4, block_size=32)
    return net.save(path, net.op("Add", sums, narrow))


def test_a_quantized_network_of_any_length_builds_for_every_x86_level(tmp_path):
    path = quantized_network(tmp_path / "net.onnx", "length")
    manifest = compiled(path, *(name for name in LEVELS if name != "aarch64"), dims={"length": range(1, 4)})
    for name, target in manifest["targets"].items():
        if not host_cpu.lacking(target["arch"]):
            require_agreement(path, {"x": (x := normal(1, 2, 64))}, farm.load(tmp_path / "out", target=name)(x))


def test_a_quantized_network_runs_on_aarch64(tmp_path):
    aarch64.require()
    compiled(path := quantized_network(tmp_path / "net.onnx", 3), "aarch64")
    y, _ = run_in_c(aarch64.COMPILER, aarch64.EMULATOR, tmp_path / "out", x := normal(1, 3, 64), 3 * 24 * 4)
    require_agreement(path, {"x": x}, y.reshape(1, 3, 24))

"""`farm compile`, and its output as a user runs it."""

import ctypes.util
import json
import shutil
import subprocess
import sys

import numpy as np
import pytest

import farm
from tests.fuzz import graphs
from tests.support import networks, standin, tools
from tests.support.networks import Net, normal, require_agreement
from tests.support.project import KERNELS


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture(scope="module")
def tiny(module_project):
    """One small network, for every target at once."""
    path = networks.residual_network(module_project.folder / "tiny.onnx", widths=[8], blocks=1, size=8)
    targets = [
        "--target",
        "wasm, CUDA" if tools.has(*tools.WASM) else "c, CUDA",
        "--target",
        "opencl,metal",
        "--name",
        "tiny",
        "--profile",
    ]
    return path, module_project.folder / "out", module_project.json("compile", path, "--to", "out", *targets)


@pytest.mark.parametrize("target", ["c", "wasm", "metal-check"])
def test_each_target_gives_the_same_answer_at_any_batch(tiny, target):
    tools.require_for(target)
    model = farm.load(tiny[1], target=target)
    assert model.target == target
    for batch in (1, 3):
        require_agreement(tiny[0], {"image": (x := normal(batch, 3, 8, 8))}, model(x))
    assert model(image=normal(0, 3, 8, 8)).shape == (0, 10)


def test_opencl_gives_it_too(tiny, module_project):
    """A process that has loaded an OpenCL driver cannot fork, as other tests do."""
    tools.require_for("opencl")
    np.save(module_project.folder / "x.npy", x := normal(3, 3, 8, 8))
    call = "import farm, numpy as np; np.save('y.npy', farm.load('out', target='opencl')(np.load('x.npy')))"
    module_project.farm("-c", call, program=[sys.executable])
    require_agreement(tiny[0], {"image": x}, np.load(module_project.folder / "y.npy"))


ON_A_GPU = """
import farm, numpy as np
from tests.support.device import to_device, to_host
model, x = farm.load("out"), np.load("x.npy")
assert model.target == "cuda"
np.save("y.npy", y := model(x))
result = model(to_device(x, stream=77))
assert (to_host(result) == y).all() and result.__cuda_array_interface__["stream"] == 77
"""


def on_the_emulator(project, x):
    np.save(project.folder / "x.npy", x)
    project.farm("-c", ON_A_GPU, program=[sys.executable], env=standin.environment())
    return np.load(project.folder / "y.npy")


def test_a_gpu_is_taken_where_there_is_one_and_else_the_cpu(tiny, module_project):
    require_agreement(tiny[0], {"image": (x := normal(2, 3, 8, 8))}, on_the_emulator(module_project, x))
    if not ctypes.util.find_library("cuda"):
        assert farm.load(tiny[1]).target == "c"
        with pytest.raises(farm.FarmError, match="cuda: NVIDIA's driver is not installed"):
            farm.load(tiny[1], target="cuda")
    with pytest.raises(farm.FarmError, match="metal: this machine has no Metal"):
        farm.load(tiny[1], target="metal")


def test_a_c_program_and_node_run_it_without_python(tiny, tmp_path):
    tools.require(*tools.WASM, "node", "cc")
    out, x = shutil.copytree(tiny[1], tmp_path / "moved here"), normal(3, 3, 8, 8)
    for built in ("model.so", "model.wasm"):
        (out / built).unlink()
    subprocess.run(tiny[2]["build_command"], shell=True, cwd=out, check=True)
    build = ["cc", "-Wall", "-Werror", KERNELS / "calls_model.c", "-I", out, out / "model.so", "-o", tmp_path / "main"]
    subprocess.run(build, check=True)
    done = subprocess.run([tmp_path / "main", out / "weights.bin"], input=x.tobytes(), capture_output=True, env={})
    assert (done.returncode, b"GFLOP/s" in done.stderr, b"peak memory" in done.stderr) == (0, True, True)
    require_agreement(tiny[0], {"image": x}, np.frombuffer(done.stdout, np.float32).reshape(3, 10))
    script = """
        import { readFileSync as read } from "node:fs";
        import { open } from "./model.mjs";
        const model = await open(JSON.parse(read("model.json")), read("model.wasm"), read("weights.bin"));
        process.stdout.write(new Uint8Array(model.run(new Float32Array(Uint8Array.from(read(0)).buffer))[0].buffer));
    """
    node = ["node", "--input-type=module", "-e", script]
    scores = subprocess.run(node, input=x.tobytes(), cwd=out, stdout=subprocess.PIPE, check=True).stdout
    require_agreement(tiny[0], {"image": x}, np.frombuffer(scores, np.float32).reshape(3, 10))


def test_the_profile_counts_each_operator(tiny):
    steps = tiny[2]["timings"]["steps"]
    assert [step["ops"][0] for step in steps] == ["Conv", "Conv", "Conv", "GlobalAveragePool", "Flatten"]
    assert sum(step["share"] for step in steps) == pytest.approx(1)
    assert 0 <= steps[1]["flops"] - 2 * 8 * 8 * 8 * 8 * 9 < 2000
    assert all(step["gflops"] == pytest.approx(step["flops"] / step["time_ms"] / 1e6) for step in steps)
    assert tiny[2]["timings"]["peak_bytes"] >= max(step["live_bytes"] for step in steps) + 2 * 8 * 8 * 9 * 4


@pytest.mark.parametrize("target", ["c", "wasm"])
def test_a_wrong_call_or_a_damaged_folder_is_an_error(tiny, target, tmp_path):
    tools.require_for(target)
    model, x = farm.load(tiny[1], target=target), normal(2, 3, 8, 8)
    for wrong in (x[0], x[:, :2], x[..., None], np.float32(1)):
        with pytest.raises(ValueError, match="image must have the shape"):
            model(wrong)
    for wrong in ([x.astype(float)], [x.astype(">f4")], [x.tolist()], [], [x, x]):
        with pytest.raises(TypeError, match="image"):
            model(*wrong)
    odd = np.frombuffer(bytes(4) + x.tobytes(), np.float32, offset=4).reshape(x.shape)
    assert (model(np.asfortranarray(x)) == model(x)).all() and (model(odd) == model(x)).all()
    out = shutil.copytree(tiny[1], tmp_path / "out")
    whole = (out / "weights.bin").read_bytes()
    for damaged in (b"", whole[:-1], whole[:30] + b"?" + whole[31:]):
        (out / "weights.bin").write_bytes(damaged)
        with pytest.raises(farm.FarmError, match="cut short, or belong to another build"):
            farm.load(out, target=target)
    (out / "weights.bin").write_bytes(whole)
    manifest = json.loads((out / "model.json").read_text())
    manifest["outputs"][0]["shape"] = [1, 5]
    for change, cause in (({}, "does not describe"), ({"format_version": 99}, "newer"), ({"inputs": 1}, "damaged")):
        (out / "model.json").write_text(json.dumps(manifest | change))
        with pytest.raises(farm.FarmError, match=cause):
            farm.load(out, target=target)


@pytest.mark.parametrize(("target", "seed"), [*(("c", seed) for seed in range(4)), ("metal", 305)])
def test_a_random_graph_compiles(target, seed, tmp_path):
    graphs.check(seed, tmp_path, target)


def test_large_weights_are_prefetched(project, farm_here):
    net = Net()
    path = net.save(project.folder / "m.onnx", net.dense(net.input("x", [29, 150]), 150, 300))
    farm_here("compile", path, "--to", "out", "--threads", 2)
    require_agreement(path, {"x": (x := normal(29, 150))}, farm.load("out")(x))
    assert b"__builtin_prefetch" in b"".join(contents(project.folder / "out/c").values())


@pytest.mark.parametrize("level", [0, 1, 2])
def test_an_encoder_with_a_batch_that_is_not_first_and_any_names(level, project, farm_here):
    net, odd = Net(), '*/ "%s\\\n\N{SNOWMAN}??/'
    tokens, mask = net.input(odd, ["seq len", "batch"], "int64"), net.input("int", ["batch", "seq len"], "bool")
    x = net.op("Transpose", net.op("Gather", net.weights(20, 12), tokens), perm=[1, 0, 2], name=odd)
    scores = net.op("MatMul", net.dense(x, 12, 12), net.op("Transpose", x, perm=[0, 2, 1]))
    weights = net.op("Softmax", net.op("Where", net.op("Unsqueeze", mask, [1]), scores, -1e4))
    y = net.op("LayerNormalization", net.op("MatMul", weights, x), net.weights(12))
    path = net.save(project.folder / "m.onnx", net.op("Transpose", y, perm=[1, 0, 2]), mask, net.weights(2))
    farm_here("compile", path, "--to", "out", f"-O{level}", "--dim", "seq len=5", "--batch", 4, "--profile")
    model = farm.load("out")
    for batch in (1, 4, 7):
        inputs = {odd: np.arange(5 * batch).reshape(5, batch) % 23 - 3, "int": normal(batch, 5) > -1}
        require_agreement(path, inputs, model(**inputs))
    with pytest.raises(farm.FarmError, match="out of range: -20 to 19"):
        model(np.full((5, 1), 2**62), np.ones((1, 5), bool))
    with pytest.raises(ValueError, match=r"int must have the shape \(2, 5\)"):
        model(np.zeros((5, 2), np.int64), np.ones((3, 5), bool))


@pytest.mark.parametrize(
    ("flags", "target"), [([], "c"), (["--symmetric"], "wasm"), (["--device=emulator:sm_86"], "cuda")]
)
def test_int8_is_close_and_says_how_close(flags, target, project, farm_here):
    tools.require_for(target)
    net = Net()
    y = net.conv(net.op("Relu", net.conv(net.input("x", ["N", 6, 5, 5]), 6, 32, 3)), 32, 16, 1)
    path, x = net.save(project.folder / "m.onnx", y), normal(4, 6, 5, 5) + 1
    np.savez("samples.npz", X=x.astype(float))
    manifest = farm_here("compile", path, "--to", "out", "--int8", "samples.npz", "--target", target, *flags)
    found = on_the_emulator(project, x) if target == "cuda" else farm.load("out")(x)
    (exact,) = networks.runtime_session(path).run(None, {"x": x})
    error = np.linalg.norm(found - exact) / np.linalg.norm(exact)
    assert 1e-3 < error < 0.03
    assert (manifest["int8"]["products"], manifest["int8"]["errors"][0]["relative_error"]) == (
        2,
        pytest.approx(error, 0.02),
    )
    code = b"".join(contents(project.folder / "out" / target).values())
    assert (b"s32.s8.s8.s32" if target == "cuda" else b"dot") in code


def test_a_calibration_file_that_does_not_fit(project, farm_here):
    net = Net()
    path = net.save(project.folder / "m.onnx", net.dense(net.input("x", [2, 3]), 3, 4))
    for arrays, cause in (
        ({"a": normal(2, 3), "b": normal(2, 3)}, "the model's inputs are 'x'"),
        ({"x": normal(3, 3)}, "of which one sample is (2, 3)"),
        ({"x": normal(0, 3)}, "of which one sample is (2, 3)"),
        ({"x": np.full((2, 3), np.nan)}, "not finite"),
        ({"x": np.array([{}])}, "not a .npz or .npy file of numbers"),
    ):
        np.savez("samples.npz", **arrays)
        assert cause in farm_here("compile", path, "--to", "out", "--int8", "samples.npz", status=2)
    assert "not a .npz" in farm_here("compile", path, "--to", "out", "--int8", path, status=2)


def test_custom_operators_and_a_failure_that_leaves_the_last_output(project, farm_here):
    custom, net = shutil.copytree(KERNELS / "custom", project.folder / "custom") / "operators.py", Net()
    y = net.op("Swish", net.op("Abs", net.input("x", ["N", 7])), domain="ours", name="first", beta=0.5)
    path = net.save(
        project.folder / "m.onnx", net.op("Neg", net.op("Shift", y, domain="ours", name="second", by=-2, gain=3.0))
    )
    refusal = farm_here("compile", path, "--to", "out", status=2)
    assert all(word in refusal for word in ("Swish", "first", "Shift", "second"))
    command, x = ["compile", path, "--to", "out", "--custom", custom], normal(3, 7)
    tools.require_for("wasm")
    farm_here(*command, "--target", "cuda,wasm")
    for found in (farm.load("out", target="c")(x), farm.load("out", target="wasm")(x), on_the_emulator(project, x)):
        np.testing.assert_allclose(found, -3 * np.roll(abs(x) / (1 + np.exp(-0.5 * abs(x))), -2, 1), 1e-5)
    project.write("out/mine.txt", "kept")
    before = contents(project.folder / "out")
    assert "'second' (Shift) has no function for opencl" in farm_here(*command, "--target", "opencl", status=2)
    project.write("custom/shift.c", "void shift(void) { oops }")
    assert "oops" in farm_here(*command, status=2)
    project.write("custom/operators.py", custom.read_text().replace("x[at] /", "x[at[0], at[1] + 1] /"))
    assert "operators.py, line 5" in farm_here(*command, status=2)
    path.write_bytes(path.read_bytes()[:40])
    assert "truncated" in farm_here(*command, status=2)
    assert contents(project.folder / "out") == before
    other = Net()
    farm_here("compile", other.save(path, other.op("Relu", other.input("x", []))), "--to", "out")
    assert farm.load("out")(np.float32(-1)) == 0
    assert {"mine.txt", "cuda", "libc"} & {each.name for each in (project.folder / "out").iterdir()} == {"mine.txt"}


def test_samples_may_not_meet_beside_a_custom_function(project, farm_here):
    net = Net()
    y = net.op("Shift", net.op("Softmax", net.input("x", ["N", 7]), axis=0), domain="ours", name="mine", by=1, gain=1.0)
    command = ["compile", net.save(project.folder / "m.onnx", y), "--to", "out"]
    refusal = farm_here(*command, "--custom", KERNELS / "custom/operators.py", "--batch", 1, status=2)
    assert all(word in refusal for word in ("mine", "depends on the others"))


def test_equal_operators_are_tuned_once_and_the_store_serves_another_model(project):
    def layers(seed, count):
        net = Net(seed)
        x = net.input("x", [24, 48])
        for _ in range(count):
            x = net.op("Relu", net.dense(x, 48, 48))
        return net.save(project.folder / f"{seed}.onnx", net.op("Softmax", x))

    def tuned(*arguments):
        steps = project.json("compile", *arguments, "--to", "out")["targets"]["c"]["steps"]
        return [step["tuned"] for step in steps if "MatMul" in step["ops"]]

    assert tuned(layers(0, 3)) == [None] * 3 and not (project.folder / "farm.db").exists()
    winner, *others = tuned(layers(0, 3), "-O3", "--time", "60s", "--trials", 3)
    assert (others, winner["evidence"]) == ([winner] * 2, "measured")
    trials = project.searched()
    assert {trial["status"] for trial in trials} == {"ok"}
    assert [trial["kernel"][:7] for trial in trials].count("product") == 3
    path = layers(1, 2)
    assert "holds another model" in project.farm("compile", path, "--to", "out", status=2).stderr
    assert tuned(path, "--force") == [winner] * 2
    require_agreement(path, {"x": (x := normal(24, 48))}, farm.load(project.folder / "out")(x))
    assert (tuned(path, "--threads", 2), project.searched()) == ([None] * 2, trials)

"""A compiled model on bad data and in a busy process: it gives the right answer, or an error."""

import os
import shutil
import subprocess
import sys

import numpy as np
import pytest

import farm
from tests.support import standin, tools
from tests.support.device import call_in, driver, new_stream, to_device, to_host
from tests.support.networks import Net, normal, require_agreement, runtime_session
from tests.support.project import KERNELS


def on_target(target, function, *arguments):
    """In a new process for those that start a driver."""
    tools.require_for(target)
    if target in ("cuda", "opencl"):
        return call_in(standin.environment() if target == "cuda" else {}, function, target, *arguments)
    return function(target, *arguments)


def compiled_for_all(project, path, *flags):
    targets = "cuda,opencl,metal" + ",wasm" * tools.has(*tools.WASM)
    project.farm("compile", path, "--to", path.stem, "--target", targets, *flags)
    return path, project.folder / path.stem


TARGETS = ["c", "wasm", "metal-check", "opencl", "cuda"]


@pytest.fixture(scope="module")
def lookups(module_project):
    net = Net()
    rows = net.op("Gather", net.weights(10, 4), net.input("ids", ["N", 3], "int64"), name="words")
    cells = net.op("GatherND", np.arange(12).reshape(2, 6), net.input("pair", ["N", 2], "int64"), name="cells")
    picked = net.op("GatherElements", rows, net.input("pick", ["N", 3, 1], "int32"), axis=2, name="picks")
    return compiled_for_all(
        module_project, net.save(module_project.folder / "lookups.onnx", picked, cells), "--batch=1,4"
    )


def indices(batch, **last):
    """The ends of each range. `last` changes the last index of an input."""
    one = {"ids": np.array([[-10, 0, 9]]), "pair": np.array([[-2, 5]]), "pick": np.int32([[[-4], [3], [0]]])}
    inputs = {name: values.repeat(batch, 0) for name, values in one.items()}
    for name, value in last.items():
        inputs[name].flat[-1] = value
    return inputs


def look_up(target, path, folder):
    model = farm.load(folder, target=target)
    for batch, wrong, cause in (
        (1, {"ids": 10}, "'words' .* -10 to 9"),
        (3, {"ids": 2**32, "pick": 4}, "'words'"),
        (5, {"pair": -7}, "'cells' .* -2 to 1, -6 to 5"),
        (1, {"pick": -5}, "'picks'"),
    ):
        with pytest.raises(farm.FarmError, match=cause):
            model(**indices(batch, **wrong))
        require_agreement(path, indices(batch), model(**indices(batch)))


@pytest.mark.parametrize("target", TARGETS)
def test_an_index_out_of_range_is_an_error_of_that_call_alone(lookups, target):
    on_target(target, look_up, *lookups)


def look_up_in_a_graph(_, path, folder):
    model, stream, outputs = farm.load(folder), new_stream(), []
    there = {name: to_device(values, stream=stream) for name, values in indices(1).items()}
    graph = driver().capture(stream, lambda: outputs.extend(model(**there)))

    def launch(**wrong):
        driver().upload(there["ids"].address, indices(1, **wrong)["ids"])
        driver().launch_graph(graph, stream)
        driver().synchronize(stream)

    for reporter in (model.wait, lambda: model(**indices(1))):
        launch(ids=10)
        assert np.isnan(to_host(outputs[0])).sum() == 1
        launch()
        with pytest.raises(farm.FarmError, match="'words'"):
            reporter()
        launch()
        model.wait()
        require_agreement(path, indices(1), list(map(to_host, outputs)))


def test_a_cuda_graph_keeps_the_error_until_the_next_wait(lookups):
    on_target("cuda", look_up_in_a_graph, *lookups)


@pytest.mark.parametrize("target", ["c", "wasm"])
def test_weights_with_any_bit_changed_are_refused(lookups, target, tmp_path):
    tools.require_for(target)
    out = shutil.copytree(lookups[1], tmp_path / "out")
    whole = np.fromfile(out / "weights.bin", np.uint8)
    for places in ([64], [515], [519, 527], [whole.size // 2], [-1]):
        (damaged := whole.copy())[places] ^= 0x80
        damaged.tofile(out / "weights.bin")
        with pytest.raises(farm.FarmError, match="the weights are damaged"):
            farm.load(out, target=target)


@pytest.mark.parametrize("target", ["c", "wasm"])
def test_winograd_spreads_nothing_that_a_direct_convolution_does_not(target, project, farm_here):
    tools.require_for(target)
    net = Net()
    y = net.conv(net.conv(net.input("x", ["N", 48, 16, 16]), 48, 48, 3), 48, 48, 3)
    farm_here("compile", path := net.save(project.folder / "m.onnx", y), "--to", "out", "--target", target, "--profile")
    model, judge, x = farm.load("out"), runtime_session(path, is_optimized=False), normal(2, 48, 16, 16)
    require_agreement(path, {"x": x}, usual := model(x))
    if target == "c":  # ordinary data takes the fast way
        assert sum(step["flops"] for step in model.profile()["steps"]) < 0.7 * 2 * 2 * 48 * 48 * 9 * 16 * 16
    for value in (np.nan, np.inf, -np.inf, -3e38, 1e12):
        x[1, 3, 6, 7] = value
        found, (expected,) = model(x), judge.run(None, {"x": x})
        np.testing.assert_array_equal(np.isfinite(found), np.isfinite(expected))
        found[1, :, 4:9, 5:10] = usual[1, :, 4:9, 5:10]
        np.testing.assert_allclose(found, usual, atol=1e-4)


@pytest.fixture(scope="module")
def quantized(module_project):
    net = Net()
    y = net.conv(net.op("Relu", net.conv(net.input("x", ["N", 6, 7, 7]), 6, 8, 3, stride=2)), 8, 8, 1)
    path = net.save(module_project.folder / "int8.onnx", y, net.dense(net.op("Flatten", y), 128, 5))
    np.save(module_project.folder / "samples.npy", normal(8, 6, 7, 7))
    return compiled_for_all(module_project, path, "--int8", "samples.npy", "--batch=2")


def spoil(target, path, folder):
    model, x = farm.load(folder, target=target), normal(2, 6, 7, 7)
    x[0, 0, 0, 0] = -1e30  # only clipped
    x[1, 5, 3, 6] = np.nan
    expected = runtime_session(path, is_optimized=False).run(None, {"x": x})
    for x[1, 5, 3, 6] in (np.nan, np.inf):
        for found, wanted in zip(model(x), expected, strict=True):
            np.testing.assert_array_equal(np.isnan(found), np.isnan(wanted))
    assert np.isnan(expected[0]).sum() == 2 * 8


@pytest.mark.parametrize("target", TARGETS)
def test_int8_keeps_a_nan_where_float32_has_it(quantized, target):
    on_target(target, spoil, *quantized)


def test_the_remainder_of_float64_is_exact(project, farm_here):
    net, generator = Net(), np.random.default_rng(0)
    edges = np.array([0, 5e-324, 3e-310, 0.1, -1, 3, 2.0**52, 2.0**53, 1e22, -1.7976931348623157e308, np.inf, np.nan])
    drawn = generator.integers(2**64, size=(2, 500), dtype=np.uint64).view(np.float64)
    a, b = np.hstack([drawn, np.reshape(np.meshgrid(edges, edges), (2, -1))])
    y = net.op("Mod", *(net.input(name, a.shape, "float64") for name in "ab"), fmod=1)
    farm_here("compile", net.save(project.folder / "m.onnx", y), "--to", "out")
    with np.errstate(all="ignore"):
        np.testing.assert_array_equal(farm.load("out")(a, b), np.fmod(a, b))


@pytest.fixture(scope="module")
def threaded(module_project):
    net = Net()
    y = net.dense(net.op("Relu", net.dense(net.input("x", [64, 256]), 256, 256)), 256, 256)
    module_project.farm("compile", net.save(module_project.folder / "m.onnx", y), "--to", "out", "--threads", 2)
    return module_project.folder


def test_a_c_program_shares_a_handle_among_threads_and_forks_from_any_folder(threaded, tmp_path):
    tools.require("cc")
    shutil.copy(KERNELS / "shares_model.c", threaded / "main.c")
    subprocess.run("cc main.c -I out out/model.so", shell=True, cwd=threaded, check=True)
    subprocess.run([threaded / "a.out", threaded / "out/weights.bin"], cwd=tmp_path, env={}, check=True, timeout=120)


def test_a_program_moves_with_its_library(threaded, tmp_path):
    tools.require("cc")
    shutil.copytree(threaded / "out", tmp_path / "here/out")
    shutil.copy(KERNELS / "shares_model.c", tmp_path / "here/main.c")
    line = "cc main.c -I out out/libmodel.so -Wl,-rpath,'$ORIGIN/out'"
    subprocess.run(line, shell=True, cwd=tmp_path / "here", check=True)
    there = (tmp_path / "here").rename(tmp_path / "there")
    subprocess.run([there / "a.out", there / "out/weights.bin"], cwd=os.sep, env={}, check=True, timeout=120)


FORKS = """
import farm, numpy as np, os, signal, threading
model, x = farm.load("out"), np.ones((64, 256), np.float32)
y = model(x)
threading.Thread(target=lambda: [model(x) for _ in iter(int, 1)], daemon=True).start()
for _ in range(5):
    if not (child := os.fork()):
        signal.alarm(30)
        os._exit(int((model(x) != y).any()))
    assert os.waitpid(child, 0)[1] == 0 and (model(x) == y).all()
os._exit(0)
"""


def test_python_forks_while_another_thread_runs_the_model(threaded, module_project):
    module_project.farm("-c", FORKS, program=[sys.executable])


LOSES_ITS_DRIVER = """
import farm, numpy as np, os, pytest, signal
model = farm.load("lookups", target="opencl")
x = [np.zeros((1, 3), int), np.zeros((1, 2), int), np.zeros((1, 3, 1), "i4")]
model(*x)
if not (child := os.fork()):
    signal.alarm(30)
    with pytest.raises(farm.FarmError, match="fork first"):
        model(*x)
    model.close()
    os._exit(0)
assert os.waitpid(child, 0)[1] == 0
model(*x)
"""


def test_a_driver_that_a_fork_left_behind_is_an_error(lookups, module_project):
    tools.require_for("opencl")
    module_project.farm("-c", LOSES_ITS_DRIVER, program=[sys.executable])

"""Python functions that launch kernels: on the emulator, on the stand-in driver and, under `make gpu`, on a GPU."""

import importlib.util
import re
import runpy
import sys
import time

import pytest

from farm.spec.loading import load_kernel
from tests.support import standin
from tests.support.device import IS_REHEARSAL
from tests.support.project import DOUBLE_ARGS, KERNELS, toml
from tests.support.rig import Rig

SOURCE = KERNELS / "python/two_kernels.py"
ARGS = [*DOUBLE_ARGS, {"name": "between", "dtype": "float32", "shape": "N", "role": "scratch"}]
KEYS = {"name": "affine", "target": "python", "shapes": [{"N": 1000}], "args": ARGS}
PARAMS = {"BLOCK": [32, 128, 100], "FAULT": ["none", "unmasked", "too large"]}


def of_function(function, **keys):
    return {**KEYS, "function": function, "reference": lambda x: 2 * x + 1, **keys}


def test_a_notebooks_triton_kernels_run_on_the_emulator(project):
    pytest.importorskip("triton")
    notebook = f"""{SOURCE.read_text()}
import farm, numpy
keys = {dict(KEYS, params=PARAMS, constraints=["BLOCK == 32 or FAULT == 'none'"])}
(result,) = farm.tune(dict(keys, function=run, reference=lambda x: 2 * x + 1), device="emulator:sm_80", progress=True)
print(result.evidence, result.device, farm.load(result)(numpy.ones(1000, "float32")).sum())
"""
    done = project.farm(project.write("notebook.py", notebook), program=[sys.executable])
    assert done.stdout == "estimated emulator:sm_80 3000.0\n"
    trials = {tuple(each["config"][name] for name in PARAMS): each for each in project.searched()}
    assert {key: each["status"] for key, each in trials.items()} == {
        (32, "none"): "ok",
        (128, "none"): "ok",
        (100, "none"): "compile_error",
        (32, "unmasked"): "crash",
    }
    assert re.search(r"notebook.py:\d+: affine: .* out of bounds, at offset 4000 of x", trials[32, "unmasked"]["error"])
    assert "power of 2" in trials[100, "none"]["error"].splitlines()[0]
    assert trials[32, "none"]["conditions"]["launches"] == 2
    assert re.search("left out .*too large.*OutOfResources", done.stderr), done.stderr


def test_a_kernel_that_a_function_launches_is_in_its_version(project):
    pytest.importorskip("triton")

    def version(name, *edit):
        path = project.write(name, "\n" * len(name) + SOURCE.read_text().replace(*edit))
        return load_kernel(of_function(runpy.run_path(str(path))["run"], params=PARAMS)).version

    assert version("a.py", "", "") == version("moved.py", "", "") != version("b.py", "+ BIAS", "- BIAS")


def _launching():
    """A function of any GPU: it copies x to y, twice over, with the driver."""

    def copies(y, x, between, HOW):
        from farm.targets.cuda.libcuda import driver

        stream = x.__cuda_array_interface__["stream"]
        driver().copy(between.data_ptr(), x.data_ptr(), 4000, stream)
        if HOW == "dawdles":  # the stand-in's clock is simulated
            time.sleep(0.002)
            if state := getattr(sys.modules.get("standin_state"), "state", None):
                state.host_ms += 2
        if HOW == "synchronizes":
            driver().synchronize(stream)
        if HOW == "returns":
            return between
        driver().copy(y.data_ptr() + 4 * (HOW == "strays"), between.data_ptr(), 4000, stream)
        return None

    params = {"HOW": ["plain", "dawdles", "synchronizes", "returns", "strays"]}
    return of_function(copies, arrays="cuda", params=params, reference=lambda x: x)


@pytest.mark.parametrize("timer", ["events", "graph"])
def test_the_hosts_time_does_not_count(gpu, timer):
    with Rig({**_launching(), "measure": {"timer": timer}}, environment=gpu) as rig:
        plain, dawdles, waits, returns, strays = (rig.trial(HOW=how) for how in rig.space.parameters["HOW"].values)
    assert dawdles.time_ms == pytest.approx(plain.time_ms, rel=0.01, abs=0.01)
    assert returns.time_ms < plain.time_ms  # the farm's own copy of what it returns is not timed
    assert "past the end of the buffer y" in strays.error
    if timer == "graph":
        assert (waits.status, "no graph can hold it" in waits.error) == ("launch_error", True)
    else:
        assert (waits.conditions["synchronizes"], "synchronizes" in dawdles.conditions) == (True, False)


def test_a_sweep_gives_each_function_its_own_device(project):
    project.write(
        "copies.py",
        """def on_host(y, x):
    y[:] = x
def on_gpu(y, x):
    from farm.targets.cuda.libcuda import driver
    driver().copy(y.data_ptr(), x.data_ptr(), 4000, 0)
""",
    )
    for entry, arrays in (("on_host", None), ("on_gpu", "cuda")):
        keys = {"name": entry, "source": "copies.py", "entry": entry, "arrays": arrays, "args": DOUBLE_ARGS}
        project.write(f"{entry}.toml", toml(KEYS | keys))
    project.write("all.toml", toml({"specs": ["on_*.toml"], "time": "4m"}))
    results = project.json("sweep", "all.toml", env=standin.environment())
    assert {each["kernel"]: "Stand-in" in each["device"] for each in results} == {"on_host": False, "on_gpu": True}


def _needs(library):
    if IS_REHEARSAL or not importlib.util.find_spec(library):
        pytest.skip(f"needs {library} on a real GPU")


@pytest.mark.gpu
@pytest.mark.parametrize("timer", ["events", "graph"])
@pytest.mark.parametrize("library", ["torch", "cupy"])
def test_a_librarys_own_operations_are_timed_on_its_stream(library, timer):
    _needs(library)

    def affine(x, between, PAUSE, SYNC):
        time.sleep(PAUSE)
        if SYNC:
            float(x[0])
        return 2 * x + 1

    keys = {"params": {"PAUSE": [0, 0.003], "SYNC": [False, True]}, "shapes": [{"N": 1 << 24}]}
    with Rig(of_function(affine, arrays=library, measure={"timer": timer}, **keys)) as rig:
        assert rig.model.device.kind == "cuda"
        quick, slow, waits = rig.trial(), rig.trial(PAUSE=0.003), rig.trial(SYNC=True)
    assert 0.02 < quick.time_ms == pytest.approx(slow.time_ms, rel=0.1)  # 256 MB at 12 TB/s is the least
    assert waits.status == "launch_error" if timer == "graph" else waits.conditions["synchronizes"]


@pytest.mark.gpu
def test_a_gpu_is_the_default_and_the_winner_takes_its_tensors(project):
    _needs("torch")
    notebook = f"""{SOURCE.read_text()}
import farm, torch
keys = dict({dict(KEYS, params=PARAMS, constraints=["FAULT != 'unmasked'"])}, function=run)
(result,) = farm.tune(keys)
x = torch.rand(1000, device="cuda")
print(result.device == torch.cuda.get_device_name(), torch.allclose(farm.load(result)(x), 2 * x + 1))
"""
    assert project.farm(project.write("notebook.py", notebook), program=[sys.executable]).stdout == "True True\n"
    assert {each["status"] for each in project.searched()} == {"ok", "compile_error"}

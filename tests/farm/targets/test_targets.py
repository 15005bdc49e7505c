"""One suite for OpenCL, WebAssembly and the Metal check, from the spec to the export."""

import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
import scipy.special

import farm
from farm import targets
from farm.export.exporting import export
from farm.results.answers import Question
from farm.spec.loading import load_kernel
from farm.targets.metal import toolchain as metal_toolchain
from farm.targets.wasm import toolchain as wasm_toolchain
from farm.targets.wasm.instance import Instance
from farm.workers.building.generated import machine_of
from kernelgen.compiler import source_of
from kernelgen.compute.tracing import trace
from kernelgen.derive.space import derive_schedule, derive_space
from kernelgen.errors import ScheduleError
from kernelgen.library import OPERATORS
from tests.fuzz import loading, running
from tests.kernels.every_dtype import every_dtype
from tests.support import tools
from tests.support.project import KERNELS, ROOT, toml
from tests.support.rig import Rig

TARGETS = ["opencl", "wasm", "metal"]
SHAPE = {"M": 13, "N": 22, "K": 520}  # deep enough for a GPU to split the depth, which takes a second launch
REVERSED = (
    "def f(x, count, scale, step): return {'y': scale * x.reshape(-1, 32)[:, ::-1].ravel(), 'count': count + step}"
)


@pytest.fixture(scope="module", autouse=True)
def _driver_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("drivers")))
        yield


@pytest.fixture(params=TARGETS)
def target(request):
    tools.require_for(request.param)
    return request.param


@pytest.fixture(scope="module")
def swept(module_project):
    """The results by target, each exported to the folder of that name."""
    usable = ["metal", *["opencl"] * tools.has_opencl(), *["wasm"] * tools.has(*tools.WASM)]
    for target in usable:
        keys = {"name": target, "target": target, "op": "matmul", "dtype": "float32", "shapes": [SHAPE]}
        module_project.write(f"specs/{target}.toml", toml(keys))
    module_project.write("night.toml", toml({"specs": ["specs/*.toml"], "time": "4m", "trials": 1}))
    results = {each["kernel"]: each for each in module_project.json("sweep", "night.toml")}
    for target in usable:
        folder = module_project.folder / target
        export(folder.with_name("farm.db"), Question(target, None, target), folder, True, print)
    return results


def operands():
    generator = np.random.default_rng(0)
    return [generator.uniform(-1, 1, [SHAPE[size] for size in sizes]).astype(np.float32) for sizes in ("MK", "KN")]


def test_a_winner_is_labelled_exported_and_loaded(module_project, swept, target):
    folder, (a, b) = module_project.folder, operands()
    assert swept[target]["evidence"] == ("estimated" if target == "metal" else "measured")
    assert farm.best(target, db=folder / "farm.db")[0].config == swept[target]["config"]
    # A process that has loaded an OpenCL driver cannot fork, as other tests do.
    np.savez(folder / "in.npz", a, b)
    call = f"import farm, numpy as np; np.save('C.npy', farm.load('{target}')(*np.load('in.npz').values()))"
    subprocess.run([sys.executable, "-c", call], cwd=folder, check=True)
    np.testing.assert_allclose(np.load(folder / "C.npy"), a @ b, atol=1e-4)


DESCRIBED = """
#include <stdio.h>
#include "farm_export.h"
int main(void) {
    for (const struct farm_arg *arg = WINNERS->args; arg->name; arg++) printf("%s %zu ", arg->name, arg->bytes);
    printf("%s %u %s", WINNERS->launches->function, WINNERS->launches->grid[0], WINNERS->launches->arguments[0]);
}"""


def test_the_header_says_what_the_manifest_does(module_project, swept, target):
    folder = module_project.folder / target
    manifest, program = json.loads((folder / "kernel.json").read_text()), module_project.write("main.c", DESCRIBED)
    command = f"cc -Wall -Wextra -Werror -DWINNERS={target}_winners -I{target} {program} && ./a.out"
    printed = subprocess.check_output(command, shell=True, cwd=module_project.folder, text=True).split()
    sizes = {arg["name"]: 4 * np.prod(arg["shape"]) for arg in manifest["args"]} | manifest["scratch"]
    launch = manifest["launches"][0]
    assert printed[:-3] == [str(word) for pair in sizes.items() for word in pair]
    assert printed[-3:] == [launch["function"], str(launch.get("grid", [0])[0]), launch["arguments"][0]]


def test_an_exported_module_is_rebuilt_and_runs_in_node(module_project, swept):
    tools.require(*tools.WASM, "node")
    folder, (a, b) = module_project.folder, operands()
    measured = (folder / "wasm/kernel.wasm").read_bytes()
    command = json.loads((folder / "wasm/kernel.json").read_text())["build_command"]
    subprocess.run(f"rm kernel.wasm && {command}", shell=True, cwd=folder / "wasm", check=True)
    assert (folder / "wasm/kernel.wasm").read_bytes() == measured
    a.tofile(folder / "A.bin")
    b.tofile(folder / "B.bin")
    subprocess.run(["node", KERNELS / "run_wasm.js", "wasm"], cwd=folder, check=True)
    np.testing.assert_allclose(np.fromfile(folder / "C.bin", np.float32), (a @ b).ravel(), atol=1e-4)


def test_the_metal_check_is_no_evidence_of_a_measurement(module_project, swept, farm_here):
    record = farm_here("evidence", "metal", "--db", module_project.folder / "farm.db", "--to", "out")
    assert (record["evidence"], record["gates"]["measured"], record["run"]) == ("estimated", False, None)


def reversing_spec(project, target, **keys):
    project.write("reversed.py", REVERSED)
    args = [
        {"name": "y", "dtype": "float32", "shape": ["N"], "role": "out"},
        {"name": "x", "dtype": "float32", "shape": ["N"]},
        {"name": "count", "dtype": "int32", "shape": ["N"], "role": "inout"},
        {"name": "scale", "dtype": "float32", "value": 1.5},
        {"name": "step", "dtype": "int64", "value": -3},
    ]
    launch = {"grid": "N // 32", "block": 32, "shared_bytes": 128 if target == "opencl" else None}
    usual = {"target": target, "entry": "reverse", "reference": "reversed.py:f", "shapes": [{"N": 96}], "args": args}
    usual |= {"params": {"FAULT": ["none"]}, "launch": None if target == "wasm" else launch}
    return project.spec("portable.c", **(usual | keys))


def test_a_hand_written_kernel_is_checked(project, target):
    faults = {
        "past_the_end": ("wrong_result", "past the end of the buffer y"),
        "alters_input": ("wrong_result", "altered the input x[0]"),
        "leaves_one_out": ("wrong_result", "y[5]"),
        "misspelt": ("compile_error", "portable.c:39"),
        "endless": ("timeout", ""),
    }
    if target == "metal":
        faults |= {"no_barrier": ("wrong_result", "y["), "one_skips_the_barrier": ("wrong_result", "same barrier")}
    with Rig(reversing_spec(project, target, measure={"timeout_s": 1})) as rig:
        for fault, (status, cause) in faults.items():
            measurement = rig.trial(FAULT=fault)
            assert (fault, measurement.status) == (fault, status), measurement.error
            assert cause in measurement.error
        assert [each.status for each in rig.measure(rig.build(), rig.build())] == ["ok", "ok"]


def test_the_shipped_transpose(target):
    with Rig(ROOT / f"configs/targets/transpose_{target}.toml", {"H": 37, "W": 70}) as rig:
        measurement = rig.check(rig.build())
    assert measurement.status == "ok", measurement.error


def machine(name, **limits):
    return machine_of(targets.TARGETS[name].language, {**targets.TARGETS[name].default_limits, **limits}, 1)


def generated(target, tensors, **limits):
    operator = trace(tensors)
    return operator, source_of(derive_schedule(operator, machine(target, **limits), {}).state, "dot")


def test_every_dtype_through_several_launches_and_scratch(target):
    operator, source = generated(target, every_dtype("float32" if target == "metal" else "float64"))
    assert target == "wasm" or (len(source.launches) > 1 and source.scratch)
    inputs = running.random_inputs(operator)
    running.require_agreement(operator, inputs, loading.run(target, source, operator, inputs))


def test_a_loop_with_barriers_and_idle_threads_survives_pocl():
    tools.require_for("opencl")
    operator, source = generated("opencl", OPERATORS["matmul"](7, 4, 23, "float32"))
    inputs = running.random_inputs(operator)
    running.require_agreement(operator, inputs, loading.run("opencl", source, operator, inputs))


def test_a_device_without_float64_says_so(project, farm_here):
    spec = project.write("a.toml", toml({"name": "a", "target": "metal", "op": "matmul", "dtype": "float64"}))
    assert "A is float64, which metal-check" in farm_here("show", spec, "--shape", "M=4,N=4,K=4", status=2)
    with pytest.raises(ScheduleError, match="opencl device has no float64"):
        generated("opencl", every_dtype("float64"), float64=0)


@pytest.mark.parametrize("name", ["matmul", "softmax"])
def test_the_space_follows_a_small_device(name):
    tensors = OPERATORS["matmul"](256, 256, 256, "float16") if name == "matmul" else OPERATORS["softmax"](8, 9000)
    operator, source = generated("opencl", tensors, max_threads=64, shared_bytes=8192)
    assert {np.prod(launch.block) for launch in source.launches} == {64}
    assert "__local" in source.text
    space = derive_space(operator, machine("opencl", max_threads=64))
    assert not any(each.endswith(("REDUCE_BY", "ASYNCHRONOUS", "WARPS")) for each in space.parameters)


@pytest.mark.parametrize(
    ("target", "keys", "cause"),
    [
        ("wasm", {"measure": {"cache": "cold"}}, "only c, cuda, ptx, opencl, metal and python kernels take it"),
        ("wasm", {"measure": {"threads": 2}}, "only c and python kernels take it"),
        ("opencl", {"measure": {"timer": "graph"}}, "only cuda, ptx and python"),
        ("opencl", {"launch": None}, r"needs a \[launch\]"),
        ("metal", {"launch": {"grid": 1, "block": 1, "shared_bytes": 4}}, "declare an array of shared memory"),
    ],
)
def test_keys_that_a_target_cannot_honour(project, target, keys, cause):
    with pytest.raises(farm.FarmError, match=cause):
        load_kernel(reversing_spec(project, target, **keys))


@pytest.mark.parametrize(
    ("target", "missing", "remedy"),
    [
        ("opencl", "pyopencl", "the `opencl` extra"),
        ("wasm", "wasmtime", "the `wasm` extra"),
        ("wasm", "WASM_CC", "install clang and lld"),
        ("metal", "CC", "install it or unset CC"),
    ],
)
def test_what_is_missing_is_named(project, farm_here, monkeypatch, target, missing, remedy):
    project.write(f"hidden/{missing}.py", "raise ImportError('it is not installed')")
    monkeypatch.setenv("PYTHONPATH", f"{project.folder / 'hidden'}:{ROOT}")
    monkeypatch.setenv(missing, "no-such-tool")
    assert remedy in farm_here("run", reversing_spec(project, target), status=2)


def test_the_metal_check_links_into_a_plain_c_program(project):
    for name, factor in (("twice", 2), ("thrice", 3)):
        source = f"kernel void {name}(device int *x, uint i [[thread_position_in_grid]]) {{ x[i] *= {factor}; }}"
        project.write(f"{name}.o", metal_toolchain.check_object(source, [name]))
    shutil.copy(KERNELS / "calls_metal.c", project.folder)
    command = "cc calls_metal.c twice.o thrice.o -lm && ./a.out"
    assert subprocess.check_output(command, shell=True, cwd=project.folder) == b"6 12 18 8\n"


def test_the_c_library_of_a_module(tmp_path):
    tools.require_for("wasm")
    functions = {"exp": np.exp, "expm1": np.expm1, "log": np.log, "tanh": np.tanh, "erf": scipy.special.erf}
    functions |= {"sin": np.sin, "cos": np.cos}
    wasm_toolchain.build_module(tmp_path, [], list(functions))
    module = Instance((tmp_path / wasm_toolchain.BINARY).read_bytes())
    sizes = [0, 5e-324, 1e-9, *np.linspace(0.01, 7, 40), 39.9, 100, 709.7, 745, 1e300, np.inf, np.nan]
    for name, function in functions.items():
        with np.errstate(all="ignore"):
            expected = function(points := np.array([*sizes, *np.negative(sizes)]))
        np.testing.assert_allclose([module.call(name, float(x)) for x in points], expected, 4e-15, err_msg=name)

    first, second, third = (module.allocate(size) for size in (100_000, 1, 70))
    assert first % 64 == second % 64 == 0
    assert first + 100_000 <= second < third
    module.call("free", first)
    module.call("free", second)
    assert module.allocate(100_100) == first  # the two have become one
    assert module.allocate(500) > third
    assert module.call("malloc", -100) == 0

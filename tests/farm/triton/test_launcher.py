"""Triton's own launcher beside the farm's runner, on the stand-in driver and, under `make gpu`, on a GPU."""

import ctypes
import json
import runpy
import struct
import sys
import zlib
from pathlib import Path

import pytest

from farm.records.candidate import Candidate
from farm.records.device import DeviceType
from farm.records.kernel import Method, TensorMap, Workload
from farm.targets.cuda.libcuda import DriverError
from farm.targets.cuda.runner import CudaRunner
from farm.targets.cuda.tensor_maps import encoded
from farm.workers.buffers import GUARD_BYTES
from tests.support import standin
from tests.support.device import IS_REHEARSAL, call_in, new_stream
from tests.support.project import KERNELS

pytest.importorskip("triton")

H100 = "Stand-in H100:sm_90"
ANY_TRANSFORM = r"global\S*\.(cs|cg|ca|cv|wt|wb)\b|maxnreg|prefetch"


@pytest.fixture(scope="module")
def cache(tmp_path_factory):
    standin.require_tritons_launcher()
    return {"TRITON_CACHE_DIR": str(tmp_path_factory.mktemp("triton"))}


def test_a_script_is_tuned_and_then_runs_its_transformed_winner(project, gpu, cache):
    script, log = KERNELS / "triton/on_a_gpu.py", project.folder / "log"
    env = {**gpu, **cache, "STANDIN_LOG": str(log), "STANDIN_FAVOURS": ANY_TRANSFORM}
    done = project.farm("tune", script, "--transforms", "--trials", 10, "--seed", 0, "--json", env=env)
    (result,) = json.loads(done.stdout)
    (tuning,) = (json.loads(line) for line in done.stderr.splitlines() if line.startswith('{"is_right'))
    project.farm("export", "accumulate", "--to", "out")
    using = json.loads(project.farm(script, "out", program=[sys.executable], env=env).stdout)

    exported = zlib.crc32((project.folder / "out/kernel.cubin").read_bytes())
    for run in (tuning, using):
        assert (run["is_right"], run["launcher"], run["BLOCK"]) == (True, "CudaLauncher", result["config"]["BLOCK"])
        assert run["cubin"] == exported or not result["transforms"]
    if log.exists():
        events = [line.split() for line in log.read_text().splitlines()]
        assert (result["evidence"], bool(result["transforms"])) == ("measured", True)
        for run in (tuning, using):  # one launch, of the winner's very binary; the trials were other processes'
            own = [event[1:] for event in events if int(event[0]) == run["pid"] and event[1] in ("launch", "module")]
            assert own[-2:] == [["module", str(exported)], ["launch", "accumulate", "0"]]
            assert [event[0] for event in own].count("launch") == 1
        assert sum(event[1] == "launch" for event in events) > 20


def _both_launches(folder):
    """Each as its sizes, its parameters' bytes, and where in those the tensor maps are."""
    import standin_modules
    import standin_torch  # noqa: F401

    from farm.targets.triton import toolchain
    from farm.triton.call import Call
    from farm.triton.problem import CallProblem

    launches = []

    def record(grid, block, shared, stream, cluster, cooperative, handle, pointers, extra):
        function = standin_modules.held(handle)
        declared = function.module.program.module.kernels[function.name]
        places = zip(standin_modules.offsets(declared.parameters)[0], declared.parameters, strict=True)
        maps = [offset for offset, parameter in places if parameter.nbytes == 128]
        launches.append(((grid, block, shared), standin_modules._arguments(declared, pointers, extra), maps))

    standin_modules._launch = record
    script = runpy.run_path(str(KERNELS / "triton/descriptors.py"))
    kernel, arguments = script["combine"], script["arguments"]()
    kernel.fn[(1,)](*arguments, **kernel.configs[0].all_kwargs())

    problem = CallProblem(Call(kernel, {}, arguments, {"grid": (1,), "warmup": False}), transforms=False)
    device_type = DeviceType(device := CudaRunner.devices(None)[0], "")
    build = toolchain.build(problem.build_job(Candidate.of(problem.space(device_type).default), device_type), folder)
    data = {name: values.reshape(-1).view("uint8") for name, values in problem.data_source.supplied.items()}
    runner = CudaRunner(device, Workload("key", problem.args, Method()), data, folder)
    runner.load(build).enqueue()
    return launches[0], launches[-1]


def test_tensor_maps_are_those_of_tritons_launcher(tmp_path, cache):
    import triton

    environment = standin.environment(H100, "pycuda", **cache)
    (sizes, theirs, maps), (our_sizes, ours, _) = call_in(environment, _both_launches, tmp_path)
    assert (our_sizes, len(maps)) == (sizes, 4)

    # Triton 3.6 does not yet clear the bit that older drivers set by mistake.
    has_remedy = "13010" in (Path(triton.__file__).parent / "backends/nvidia/driver.c").read_text()

    def relative(block, start):
        """With each address as an offset into its allocation."""
        block = bytearray(block)
        for at in maps:
            address, flags = struct.unpack_from("2Q", block, at)
            struct.pack_into("2Q", block, at, address % 2**39 - start, flags * has_remedy)
        return bytes(block)

    assert relative(ours, GUARD_BYTES) == relative(theirs, 0)
    flags = [bool(struct.unpack_from("2Q", ours, at)[1]) for at in maps]
    assert flags == [False, True, False, False]


def _refusals():
    new_stream()
    ctypes.CDLL("libcuda.so.1").cuMemAlloc_v2(ctypes.byref(address := ctypes.c_void_p()), ctypes.c_size_t(1 << 20))
    usual = {"offset": 0, "data_type": 6, "sizes": (64, 64), "strides": (128,), "box": (32, 8), "swizzle": 2}
    changes = [{}, {"offset": 8}, {"strides": (136,)}, {"box": (4, 8)}, {"box": (32, 512)}, {"box": (64, 8)}]
    changes += [{"sizes": (64, 0)}, {"data_type": 1, "fills_with_nans": True}]
    codes = []
    for change in changes:
        try:
            encoded(TensorMap("x", **{"fills_with_nans": False, **usual, **change}), address.value)
            codes.append(0)
        except DriverError as error:
            codes.append(error.code)
    return CudaRunner.devices(None)[0].limits["capability"], codes


def test_the_driver_refuses_a_bad_tensor_map(gpu):
    capability, codes = call_in(gpu and standin.environment(H100), _refusals)
    if capability < 90:
        pytest.skip("needs sm_90")
    assert codes == [0] + [1] * 7


@pytest.mark.gpu
def test_a_kernel_with_descriptors_is_tuned_on_a_gpu(project, cache):
    assert project.farm("tune", KERNELS / "triton/descriptors.py", env=cache).stdout.startswith("True\n")
    assert [trial["status"] for trial in project.searched()] == ["ok", "ok"]

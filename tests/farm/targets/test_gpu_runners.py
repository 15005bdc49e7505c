"""One suite for the emulator, each binding on the stand-in driver, and a real GPU; and then what is each's own."""

import json
import os

import pytest

from farm.records.job import SamplingPlan
from farm.records.measurement import WorkerError
from farm.targets.cuda import emulator
from tests.support import standin
from tests.support.kernel_specs import gpu_spec, mixed_spec, own_spec
from tests.support.project import DOUBLE_ARGS, ROOT
from tests.support.rig import Rig

# Each fault's status, with a part of the emulator's message and of the GPU's.
FAULTS = {
    "none": ("ok", None, None),
    "half": ("wrong_result", "y[500] was not written", "y[500] was not written"),
    "alters_input": ("wrong_result", "altered the input x[5]", "altered the input x[5]"),
    "wild": ("crash", "thread (0,0,0) of block (0,0,0): writes 4 bytes out of bounds", "illegal memory access"),
    "misaligned": ("crash", "misaligned address", "misaligned address"),
    "asserts": ("crash", "the assertion `10 != 10` failed", "device-side assert"),
    "hangs": ("timeout", "within 5 s", "within 5 s"),
}


def on(device, spec, shape=None, **environment):
    if device == "emulator":
        return Rig(spec, shape, emulate="sm_86")
    if device == "gpu":
        return Rig(spec, shape)
    return Rig(spec, shape, standin.environment(binding=device, **environment))


@pytest.fixture(params=["emulator", "ctypes", "pycuda", pytest.param("gpu", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture(params=["ctypes", "pycuda"])
def binding(request):
    return request.param


def logged(log, *kinds):
    return [words[1:] for words in map(str.split, log.read_text().splitlines()) if words[1] in kinds]


def test_each_fault_gets_its_status_and_harms_no_later_candidate(project, device):
    with on(device, gpu_spec(project, list(FAULTS), measure={"timeout_s": 5})) as rig:
        for fault, (status, *causes) in FAULTS.items():
            measurement = rig.trial(FAULT=fault)
            assert measurement.status == status, (fault, measurement.error)
            assert status == "ok" or causes[device != "emulator"] in measurement.error
            if fault in ("wild", "hangs"):
                assert rig.trial().status == "ok"


def test_launch_limits_and_large_shared_memory(project, device):
    launch = {"grid": ["ceil_div(N, BLOCK)", "ROWS"], "block": ["BLOCK"], "shared_bytes": "SHARED"}
    params = {"FAULT": ["none"], "BLOCK": [128], "SHARED": [512], "ROWS": [1]}
    with on(device, gpu_spec(project, launch=launch, params=params)) as rig:
        most = rig.model.device.limits["shared_bytes"]
        assert rig.trial(SHARED=most).status == "ok"
        for config, cause in (
            ({"BLOCK": 2048}, "threads"),
            ({"SHARED": most + 1024}, "shared"),
            ({"ROWS": 70000}, "along y"),
        ):
            measurement = rig.trial(**config)
            assert (measurement.status, cause in measurement.error) == ("launch_error", True)


def test_scalars_symbols_and_an_inout_buffer(project, device):
    with on(device, mixed_spec(project)) as rig:
        measurement = rig.trial()
    assert measurement.status == "ok", measurement.error
    assert measurement.time_ms < 0.1  # restoring y, which the stand-in makes slow, is not counted


class TestEmulator:
    def test_finds_what_a_gpu_would_let_pass(self, project):
        faults = {
            "overrun": (
                "crash",
                "thread (104,0,0) of block (7,0,0): writes 4 bytes out of bounds, at offset 4000 of y",
            ),
            "shared_overrun": ("crash", "outside every shared array"),
            "races": ("wrong_result", "shared-memory race"),
            "reads_unwritten": ("wrong_result", "never written"),
            "deadlocks": ("crash", "deadlocked barrier"),
            "unsupported": ("launch_error", "`brkpt;`: the emulator lacks this instruction"),
        }
        with on("emulator", gpu_spec(project, ["none", *faults])) as rig:
            for fault, (status, cause) in faults.items():
                measurement = rig.trial(FAULT=fault)
                assert (measurement.status, measurement.error[:9]) == (status, "PTX line "), measurement.error
                assert cause in measurement.error

    @pytest.mark.parametrize("reference", ["reference.py:twice", None])
    def test_samples_a_large_launch_and_checks_what_it_ran(self, project, reference):
        size = emulator.BUDGET // 40 + 1
        source = """__global__ void twice(float *y, const float *x) {
            int i = blockIdx.x * blockDim.x + threadIdx.x;
            if (i < N && !(FAULT == 2 && i % 2)) y[i] = FAULT == 1 && i == N - 1 ? 0 : 2 * x[i];
        }"""
        keys = {"launch": {"grid": "ceil_div(N, BLOCK)", "block": "BLOCK"}, "params": {"FAULT": [0], "BLOCK": [128]}}
        project.write("own.cu", source)
        with on("emulator", project.spec("own.cu", target="cuda", reference=reference, **keys), {"N": size}) as rig:
            conditions = rig.trial().conditions
            assert (conditions["sampled"], conditions["blocks_run"]) == (True, 3)
            assert conditions["counts"]["store_sectors"] == -(-size // 8)
            assert rig.trial(BLOCK=96).status == "ok"
            assert f"y[{size - 1}] is 0" in rig.trial(FAULT=1).error
            assert "cannot fill" in rig.trial(FAULT=2).error


class TestEachBinding:
    def test_a_write_into_a_guard_zone_is_found(self, project, binding):
        with on(binding, gpu_spec(project, ["none", "overrun"])) as rig:
            assert rig.model.device.binding.startswith(binding)
            assert "past the end of the buffer y" in rig.trial(FAULT="overrun").error

    @pytest.mark.parametrize("timer", ["events", "graph"])
    def test_the_hosts_slowness_does_not_count(self, project, binding, timer):
        log, spec = project.folder / "log", gpu_spec(project, measure={"timer": timer})
        with on(binding, spec, STANDIN_LOG=log) as rig, on("emulator", spec) as emulated:
            measurement = rig.trial()
            assert measurement.time_ms == pytest.approx(emulated.trial().time_ms, rel=1e-3)
        assert bool(logged(log, "graph")) == (timer == "graph")

    def test_cycles_are_counted_in_the_kernel_and_the_export_stays_plain(self, binding):
        spec = ROOT / "configs/tiles/gemm_tile.toml"
        with on(binding, spec, {"M": 4, "N": 4, "K": 4}) as rig:
            build, plain, merged = rig.build(), rig.trial(), rig.trial("vec_ld", "vec_st")
        # The emulator's clock ticks once for each instruction, and the merged accesses are 36 fewer.
        assert (plain.time_ms - merged.time_ms) * 1.7e6 == pytest.approx(36)
        assert b"clock" not in build.files["kernel.ptx"]

    def test_a_cold_timing_flushes_before_each_call_off_the_clock(self, project, binding):
        log, flush = project.folder / "log", ["memset", str(2 << 16)]
        with on(binding, gpu_spec(project, measure={"cache": "cold"}), STANDIN_LOG=log) as rig:
            assert rig.trial().time_ms < 0.1
        calls = [words for words in logged(log, "memset", "launch") if words[0] == "launch" or words == flush]
        timed = calls[1:-1]  # less the two checked calls
        assert timed[::2] == [flush] * (len(timed) // 2)
        assert {words[0] for words in timed[1::2]} == {"launch"}

    def test_the_context_is_kept_until_a_candidate_spoils_it(self, project, binding):
        log, faults = project.folder / "log", ["none", "half", "wild"]
        with on(binding, gpu_spec(project, faults), STANDIN_LOG=log) as rig:
            processes = []
            for fault in (*faults, "none"):
                rig.trial(FAULT=fault)
                processes.append([line for line in log.read_text().splitlines() if " launch " in line][-1].split()[0])
        assert processes[0] == processes[1] == processes[2] != processes[3] != str(os.getpid())

    @pytest.mark.parametrize(
        "faults",
        [
            [["cuMemAlloc_v2", 2, 2]],  # pycuda tries twice
            [["cuModuleLoadData", 2, 1], ["cuModuleLoadDataEx", 2, 2]],
            [["kernel", 214, 1]],
            [["kernel", 220, 1]],
            [["kernel", 719, 1], ["cuDevicePrimaryCtxRetain", 999, 1]],
        ],
        ids=["full", "full at loading", "ECC", "NVLink", "off the bus"],
    )
    def test_a_fault_of_the_machine_is_not_the_candidates(self, project, binding, faults):
        with on(binding, gpu_spec(project), STANDIN_FAULTS=project.folder / "faults") as rig:
            assert rig.trial().status == "ok"
            project.write("faults", json.dumps(faults))
            with pytest.raises(WorkerError, match="the GPU failed"):
                rig.trial()
            project.write("faults", "[]")
            assert rig.trial().status == "ok"


class TestConditions:
    @pytest.mark.parametrize(
        ("readings", "attempts", "disturbed"),
        [
            ([{"others": 3}], 1, None),
            ([{"sm_mhz": 1980}, {"sm_mhz": 1500, "reasons": 0x4}], 1, None),
            ([{"sm_mhz": None, "reasons": None, "others": None}], 1, None),
            ([{}, {"others": 1, "working": True}, {}], 2, None),
            ([{"others": None, "working": True}], 3, "another process was working on the GPU"),
            ([{"sm_mhz": 1000}, {}], 2, None),
            ([{"reasons": 0x40}], 3, "the GPU was throttled (hardware thermal slowdown)"),
            ([{"reasons": 0x40, "old": True}], 3, "the GPU was throttled (hardware thermal slowdown)"),
        ],
    )
    def test_a_disturbed_timing_is_repeated(self, project, readings, attempts, disturbed):
        with on("ctypes", gpu_spec(project), STANDIN_NVML=json.dumps(readings)) as rig:
            conditions = rig.trial().conditions
        assert (conditions["attempts"], conditions.get("disturbed")) == (attempts, disturbed)
        after = conditions["nvml"]["after"]
        assert (after["sm_mhz"], after["celsius"]) == (readings[-1].get("sm_mhz", 1700), 55)
        assert rig.model.device.driver == "580.00-standin"

    @pytest.mark.parametrize("old", [False, True])
    def test_a_pynvml_that_lacks_some_calls(self, project, old):
        gone = ["TemperatureV", "CurrentClocksEventReasons"] if old else ["Temperature", "CurrentClocksThrottleReasons"]
        project.write(
            "site/sitecustomize.py", "import pynvml\n" + "".join(f"del pynvml.nvmlDeviceGet{n}\n" for n in gone)
        )
        environment = standin.environment(STANDIN_NVML=json.dumps([{"old": old, "reasons": 0x4}]))
        environment["PYTHONPATH"] += f":{project.folder}/site"
        with Rig(gpu_spec(project), None, environment) as rig:
            after = rig.trial().conditions["nvml"]["after"]
        assert (after["celsius"], after["throttling"]) == (55, ["power cap"])

    def test_mig_slices_are_told_apart(self, project):
        with on("ctypes", gpu_spec(project), gpus="A100 MIG 1g.5gb:sm_80,A100 MIG 1g.5gb:sm_80") as rig:
            first, second = rig.node.report().devices
            assert (first.uid[:4], first.uid != second.uid, first.measures_energy) == ("MIG-", True, False)
            assert rig.trial().conditions["nvml"]["after"]["sm_mhz"] == 1700


class TestChecksOnTheDevice:
    SIZE = 1 << 17
    SOURCE = """__global__ void twice(float *y, const float *x) {
        int i = blockIdx.x * 1024 + threadIdx.x;
        y[i] += i == WRONG_AT ? 7 : 2 * x[i];
    }"""

    def spec(self, project):
        args = [DOUBLE_ARGS[0] | {"role": "inout"}, DOUBLE_ARGS[1]]
        keys = {"launch": {"grid": "N // 1024", "block": 1024}, "params": {"WRONG_AT": [-1]}, "args": args}
        return own_spec(project, self.SOURCE, "a['y'] + 2 * a['x']", shapes=[{"N": self.SIZE}], **keys)

    def test_after_the_first_trial_only_the_cubin_and_the_verdicts_move(self, project):
        log = project.folder / "log"
        with on("ctypes", self.spec(project), STANDIN_LOG=log) as rig:
            assert rig.trial().status == "ok"
            assert sum(int(size) for _, size in logged(log, "moved")) > 3 * 4 * self.SIZE
            log.unlink()
            assert rig.trial(WRONG_AT=70_001).error.startswith("y[70001] is ")
            assert rig.measure(rig.build(), plan=SamplingPlan(3, 3, 1, 1))[0].status == "ok"
        assert sum(int(size) for _, size in logged(log, "moved")) < 24 << 10

    def test_a_gpu_with_no_room_for_the_copies_is_checked_from_the_host(self, project):
        with on("ctypes", self.spec(project), STANDIN_MEMORY=15 * self.SIZE) as rig:
            assert rig.trial().status == "ok"
            assert rig.trial(WRONG_AT=70_001).error.startswith("y[70001] is ")

"""`farm evidence` and the energy objective, on the emulator and on the stand-ins for the driver and NVML."""

import json

import pytest

from farm.evidence import rates
from farm.records.errors import FarmError
from farm.records.job import SamplingPlan
from tests.support import standin
from tests.support.project import ROOT
from tests.support.rig import Rig


def samples(count, utilisation, watts=200.0):
    return [{"watts": watts, "celsius": None, "sm_mhz": 1500.0, "utilisation": utilisation}] * count


@pytest.mark.parametrize(
    ("taken", "active", "watts", "representative"),
    [
        (samples(20, 90) + samples(30, 49, 60), 20, 200, True),
        (samples(19, 100), 19, 200, False),
        (samples(20, 100) + samples(6, 50), 26, 200, False),
        (samples(30, 0), 0, None, False),
        (samples(30, None), None, None, False),
        (samples(30, 100, None), None, None, False),
    ],
)
def test_when_power_is_representative(taken, active, watts, representative):
    run = {"samples": taken, "passes": [{"time_ms": each} for each in (2, 9, 1)]}
    power, throughput = rates.power(run), rates.throughput(run, {"tops": 4, "gflops": None})
    assert (power["active_samples"], power["watts"], power["representative"], power["celsius"]) == (
        active,
        watts,
        representative,
        None,
    )
    assert throughput == {
        "time_ms": 2,
        "tops": 2000,
        "tops_per_watt": watts and 10,
        "gflops": None,
        "gflops_per_watt": None,
    }


def test_int6_with_and_without_a_gpu(project, farm_here):
    spec = ROOT / "configs/generated/int6_int4_cuda.toml"
    project.farm("tune", spec, "--shape", "M=40,N=16,K=200", "--device", "emulator:sm_86", "--trials", 1)
    record = farm_here("evidence", "int6_int4_cuda", "--to", "static")
    assert [name for name, holds in record["gates"].items() if holds] == [
        "expected_instructions",
        "no_spills",
        "registers_below_128",
    ]
    counts, int6 = record["instructions"], record["int6"]
    assert (
        counts["tensor_dense"],
        counts["tensor_sparse"] > 0,
        counts["logic"] > 0,
        record["resources"]["constant_bytes"] > 0,
    ) == (0, True, True, True)
    assert (record["run"], record["power"]["watts"], int6["slowdown"], int6["compute_peak"]["logical_tops"]) == (
        None,
    ) * 4
    assert [int6["compute_peak"][key] for key in ("blocks", "threads", "iterations")] == [160, 256, 20_000]
    text = (project.folder / "static/evidence.md").read_text()
    assert "| watts | not measured |" in text and "nothing was run" in text

    effort = ["--passes", 2, "--duration", "1.2s", "--blocks", 2, "--threads", 64, "--iterations", 3]
    gpu = standin.environment(STANDIN_NVML=json.dumps([{"watts": 250, "celsius": None}]))
    record = project.json("evidence", "int6_int4_cuda", "--to", "run", *effort, env=gpu)
    assert all(record["gates"].values()), record["notes"]
    assert (record["power"]["watts"], record["power"]["celsius"], record["evidence"]) == (250, None, "estimated")
    peak, real = record["int6"]["compute_peak"], record["int6"]["real_data"]
    assert real["logical_tops"] == pytest.approx(2 * 40 * 16 * 200 / real["time_ms"] / 1e9)
    assert real["logical_tops_per_watt"] == pytest.approx(real["logical_tops"] / 250)
    assert peak["hardware_tops"] == pytest.approx(2 * peak["logical_tops"])
    assert record["int6"]["slowdown"] == pytest.approx(peak["logical_tops"] / real["logical_tops"])
    assert (
        real["hardware_tops"] > 2 * real["logical_tops"] and real["bytes"] == 3 * 2 * 32 * 28 + 16 * 200 + 40 * 16 * 4
    )


def frugal_spec(project):
    """On the stand-in, power grows with a block's threads. The small block is the slower, and takes the less energy."""
    project.write(
        "own.cu",
        "__global__ void twice(float *y, float *x) { for (int i = threadIdx.x; i < N; i += BLOCK) y[i] = 2 * x[i]; }",
    )
    keys = {"params": {"BLOCK": [256, 64]}, "launch": {"grid": 1, "block": "BLOCK"}, "measure": {"objective": "Energy"}}
    return project.spec("own.cu", target="cuda", shapes=[{"N": 256}], transforms=False, **keys)


def test_tuning_for_energy(project):
    (result,) = project.json("tune", frugal_spec(project), env=standin.environment())
    assert (result["config"], result["speedup"] < 1) == ({"BLOCK": 64}, True)
    assert result["energy_j"] == pytest.approx(64 * result["time_ms"] / 1000, 0.05)
    assert result["default_energy_j"] == pytest.approx(256 * result["default_time_ms"] / 1000, 0.05)


def test_energy_from_power_alone_and_from_nothing(project, farm_here):
    spec = frugal_spec(project)
    with Rig(spec, environment=standin.environment(STANDIN_NVML='[{"counter": null}]')) as rig:
        (measured,) = rig.measure(rig.build(), plan=SamplingPlan(1, 3, 1, 0.1))
        assert measured.cost == pytest.approx(256 * measured.time_ms / 1000, 0.05)
    with pytest.raises(FarmError, match="Stand-in 3090 cannot measure energy"):
        Rig(spec, environment=standin.environment(STANDIN_NVML='[{"counter": null, "watts": null}]'))
    assert "cannot measure energy" in farm_here("tune", spec, "--device", "emulator:sm_86", status=2)

"""A Ray cluster that others use too, or that scales: with the real Ray and its autoscaler, on stand-in GPUs."""

import json
import signal

import pytest

from tests.support import standin, tools
from tests.support.cluster import autoscaler, lone_cluster, sharing
from tests.support.project import FARM, matching, named, stored, wait_until


@pytest.fixture(autouse=True)
def _namespaces():
    if reason := lone_cluster.lacking():
        tools.lacking(reason)


def test_no_gpu_is_held_by_the_farm_and_another_job(project):
    outcome = sharing.beside_a_rival(project, gpus=3, seconds=50, seed=0)
    assert (outcome.status, outcome.events["both"]) == (0, 0), outcome
    assert outcome.handovers >= 3 and outcome.trials > 3, outcome


@pytest.mark.parametrize("version", [1, 2])
def test_a_group_of_gpus_starts_from_zero_loses_a_node_and_scales_down(project, version):
    groups = {name: ({"CPU": 1, "GPU": 1, f"accelerator_type:{name}": 1}, 3) for name in ("T4", "A100")}
    autoscaler.write_config(config := project.folder / "cluster.json", groups, idle_s=3)
    environment = project.env | standin.environment("Stand-in A100:sm_80") | autoscaler.environment(version)
    environment["CUDA_VISIBLE_DEVICES"] = "5"  # which is then Ray's id for the driver's first GPU

    def workers():
        raylets = named(project.processes(), "raylet")
        return matching(raylets, lambda each: autoscaler.HEAD_ID not in str(each.cmdline()))

    with lone_cluster.LoneCluster([f"--num-cpus 0 --autoscaling-config {config}"], environment) as cluster:
        options = {"program": [*cluster.enter, *FARM], "env": cluster.environment}
        tune = ("tune", sharing.gpu_spec(project, 40), "--address", lone_cluster.ADDRESS, "--json")
        stderr = project.farm(*tune, "--device", "h100", "--wait", "3s", status=2, **options).stderr
        assert "no node with a GPU of the accelerator type H100 joined within" in stderr
        assert not workers()

        tuning = project.start(*tune, "--device", "a100", "--devices", 1, **options)
        wait_until(lambda: stored(project)[0][0] > 2 or tuning.poll() is not None, 120, "some trials")
        assert tuning.poll() is None, tuning.communicate()[1]
        (first,) = workers()
        assert "accelerator_type:A100" in str(first.cmdline())
        first.kill()
        before = stored(project)[0][0]
        wait_until(lambda: stored(project)[0][0] > before + 3, 120, "trials on a second node")
        tuning.send_signal(signal.SIGSTOP)  # so it has no jobs for a while, as when a reference is slow
        wait_until(lambda: not workers(), 90, "the idle node to go")
        tuning.send_signal(signal.SIGCONT)
        stdout, stderr = tuning.communicate(timeout=180)
        assert tuning.returncode == 0, stderr
        assert "waiting up to 10 min for a node with a GPU of the accelerator type A100" in stderr
        assert json.loads(stdout)[0]["confirmed"]
        assert sorted(each["config"]["X"] for each in project.searched("--status", "ok")) == list(range(40))
        wait_until(lambda: not workers(), 60, "the last node to go")

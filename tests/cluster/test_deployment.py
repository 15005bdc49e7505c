"""Nodes that have only Ray, and the shipped files for KubeRay and Slurm."""

import json
import shlex
import shutil
import sysconfig
import venv
import zipfile
from importlib import metadata
from pathlib import Path

import pytest
import yaml
from ray.autoscaler._private.kuberay.autoscaling_config import _derive_autoscaling_config_from_ray_cr
from ray.runtime_env import RuntimeEnv

from tests.support import tools
from tests.support.cluster import hosts, lone_cluster
from tests.support.project import FARM, ROOT, Project, named, toml, wait_until

SLURM = """ClusterName=test
SlurmctldHost=head(10.77.0.1)
AuthType=auth/none
CredType=cred/none
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SlurmdParameters=config_overrides
StateSaveLocation=/tmp/state
SlurmdSpoolDir=/tmp/spool
SlurmctldPidFile=/tmp/slurmctld.pid
SlurmdPidFile=/tmp/slurmd.pid
GresTypes=gpu
NodeName=head NodeAddr=10.77.0.1 CPUs=2 Gres=gpu:1
NodeName=second NodeAddr=10.77.0.2 CPUs=2 Gres=gpu:1
PartitionName=all Nodes=ALL Default=YES
"""


def python_without(folder, *packages):
    """An environment with this one's other packages, as links."""
    venv.create(folder, symlinks=True)
    site = Path(sysconfig.get_path("purelib", vars={"base": folder}))
    for path in Path(sysconfig.get_path("purelib")).iterdir():
        if not any(name in path.name for name in packages):
            (site / path.name).symlink_to(path)
    return str(folder / "bin/python")


def write_wheel(folder, name):
    installed = metadata.distribution(name)
    with zipfile.ZipFile(folder / f"{name}-{installed.version}-py3-none-any.whl", "w") as wheel:
        for path in installed.files:
            if path.suffix != ".pyc":
                wheel.write(path.locate(), path)


def test_the_farm_and_its_packages_travel_to_a_node_that_has_only_ray(project):
    if reason := lone_cluster.lacking():
        tools.lacking(reason)
    python = python_without(project.folder / "bare", "kernelfarm", "ml_dtypes", "wasmtime")
    (wheels := project.folder / "wheels").mkdir()
    write_wheel(wheels, "ml_dtypes")
    environment = project.env | {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": str(wheels), "PYTHONPATH": ""}
    with lone_cluster.LoneCluster(["--num-cpus 2"], environment, python) as cluster:
        options = {"program": [*cluster.enter, *FARM], "env": cluster.environment}
        tune = ("tune", project.spec(), "--address", lone_cluster.ADDRESS)
        stderr = project.farm(*tune, status=2, **options).stderr
        assert "No module named 'farm'" in stderr and "--runtime-env" in stderr
        assert project.json(*tune, "--runtime-env", **options)[0]["config"] == {"MICROSECONDS": 300}
        project.spec(target="wasm")
        stderr = project.farm(*tune, "--runtime-env", status=2, **options).stderr
        assert "No matching distribution found for wasmtime==" in stderr


def test_rays_autoscaler_reads_the_kuberay_job(farm_here):
    job = yaml.safe_load((ROOT / "configs/kuberay-job.yaml").read_text())["spec"]
    cluster = {"metadata": {"name": "nightly", "namespace": "default"}, "spec": job["rayClusterSpec"]}
    group = _derive_autoscaling_config_from_ray_cr(cluster)["available_node_types"]["a100"]
    assert group["resources"].items() >= {"GPU": 1, "accelerator_type:A100": 1}.items()
    assert (group["min_workers"], group["max_workers"]) == (0, 8)
    assert RuntimeEnv(**yaml.safe_load(job["runtimeEnvYAML"])).has_pip()
    _, _, _, *arguments = shlex.split(job["entrypoint"])
    assert (ROOT / "configs" / arguments[1]).exists()
    assert farm_here(*arguments, status=2).startswith(f"farm: error: {arguments[1]}")  # and not an option


def test_the_slurm_script_runs_a_sweep_on_two_nodes_and_ends_its_ray():
    if not shutil.which("slurmctld") or hosts.lacking():
        pytest.skip("needs root, and Slurm's slurmctld, slurmd and clients")
    with hosts.Host("head", "10.77.0.1") as head, hosts.Host("second", "10.77.0.2") as second:
        hosts.connect(head, second)
        conf = {"SLURM_CONF": "/tmp/slurm.conf"}
        for host in (head, second):
            host.path("/tmp/slurm.conf").write_text(SLURM)
            host.path("/tmp/gres.conf").write_text("Name=gpu File=/dev/null\n")
            host.path("/tmp/cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
            host.run(
                "rm -r .ray; mkdir /tmp/state /tmp/spool; printf '10.77.0.1 head\\n10.77.0.2 second\\n' >> /tmp/hosts"
            )
            host.run("(slurmctld; true) &> /dev/null" if host is head else "true", **conf)
            host.run("slurmd &> /dev/null", **conf)
        project = Project(head.path(hosts.HOME))
        spec = project.spec(params={"MICROSECONDS": range(30_000, 30_040)})
        project.write("sweep.toml", toml({"specs": [spec.name], "time": "3m"}))
        sbatch = f"sbatch --wait --cpus-per-task 1 --gpus-per-node 1 -o log {ROOT}/configs/slurm-sweep.sh sweep.toml"
        head.run(f"{sbatch} || (cat log; false)", **conf)
        trials = json.loads(head.run("farm trials --json"))
        assert {each["conditions"]["node"] for each in trials} == {"head", "second"}
        assert sum(each["purpose"] == "search" for each in trials) == 40
        wait_until(lambda: not named(head.processes() + second.processes(), "raylet", "gcs_server"), 30)

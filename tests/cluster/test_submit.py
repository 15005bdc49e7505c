"""`ray up`, `ray submit` and `ray job submit` on two hosts, with the shipped cluster file and Postgres."""

import json
import re
import shutil
import tomllib

import pytest
import yaml
from ray.autoscaler._private.util import prepare_config, validate_config

from tests.support import tools
from tests.support.cluster.hosts import HOME
from tests.support.project import ROOT, Project, named, toml, wait_until


def query(head, sql):
    return head.run(f'psql -At {head.db} -c "{sql}"').split()


@pytest.fixture(scope="module")
def head(hosts):
    tools.require_hosts("sshd", "ssh", "rsync", "psql")
    head, second = hosts
    head.run("mkdir .ssh && ssh-keygen -q -t ed25519 -N '' -f .ssh/id_ed25519")
    for host in hosts:
        host.path("/tmp/authorized").write_text(head.path(f"{HOME}/.ssh/id_ed25519.pub").read_text())
        host.run("ssh-keygen -q -t ed25519 -N '' -f /tmp/host_key")
        options = "-o AuthorizedKeysFile=/tmp/authorized -o StrictModes=no -o PidFile=none -o UsePAM=yes"
        host.run(f"$(command -v sshd) -f /dev/null -h /tmp/host_key {options}")
        wait_until(lambda host=host: ":22 " in host.run("ss -ltn"), what="sshd")
    clone = head.path("/tmp/clone")
    shutil.copytree(ROOT / "configs", clone / "configs")
    shutil.copytree(ROOT / "farm", clone / "farm", ignore=lambda _, names: set(names) - {"launch.py"})
    text = (clone / "configs/cluster.yaml").read_text().replace("ssh_user: farm", "ssh_user: root")
    (clone / "configs/cluster.yaml").write_text(
        text.replace("192.0.2.10", head.address).replace("192.0.2.11", second.address)
    )
    head.run("cd /tmp/clone && ray up -y configs/cluster.yaml", RAY_UP_enable_autoscaler_v2="0")
    wait_until(lambda: named(second.processes(), "raylet"), 120, "the second node")
    wait_until(lambda: "/4.0 CPU" in head.run("ray status") or "2 local" in head.run("ray status"), 60, "Ray to see it")
    second.run("rm -r configs")
    return head


def test_ray_submit_of_the_nightly_sweep(head):
    nightly = head.path(f"{HOME}/configs/nightly.toml")
    keys = tomllib.loads(nightly.read_text()) | {"specs": ["stencil.toml", "*_cuda.toml"], "trials": 24, "policy": None}
    nightly.write_text(toml(keys))
    spec = nightly.with_name("stencil.toml")
    spec.write_text(re.sub("(?m)^shapes = .*", "shapes = [{ H = 300, W = 500 }]", spec.read_text()))
    sweep = f"sweep configs/nightly.toml --db {head.db}"
    assert "speed-up" in head.run(f"cd /tmp/clone && ray submit configs/cluster.yaml farm/launch.py -- {sweep}", 1)
    summary = json.loads(head.run("cat nightly.summary.json"))
    assert (summary["exit_status"], len(summary["problems"])) == (1, 3)  # no node has a GPU
    assert query(head, "SELECT outcome, exit_status FROM farm_sweeps") == ["done|1"]
    nodes = "SELECT DISTINCT conditions ->> 'node' FROM farm_log WHERE kernel = 'stencil' AND status = 'ok' ORDER BY 1"
    assert query(head, nodes) == ["head", "second"]
    (result,) = json.loads(head.run(f"farm best stencil --json --db {head.db}"))
    assert result["shape"] == {"H": 300, "W": 500}


def test_ray_job_submit_from_a_folder_with_modules_of_our_names(head):
    project = Project(head.path("/tmp/job"))
    for name in ("db.py", "search.py", "workers.py", "records.py"):
        project.write(name, "raise SystemExit('not this one')")
    project.write("job.toml", toml({"specs": [project.spec().name], "time": "2m"}))
    head.run(
        "cd /tmp/job && ray job submit --address http://127.0.0.1:8265 --working-dir . "
        "-- python -m farm.launch sweep job.toml"
    )
    assert json.loads(head.run("cat job.summary.json"))["exit_status"] == 0
    (result,) = json.loads(head.run("farm best --json"))  # the job's own folder is gone, so the store is at home
    assert result["config"] == {"MICROSECONDS": 300}


def test_ray_job_submit_from_a_clone_with_its_links(head):
    project = Project(head.path("/tmp/whole"))
    for name in ("db", "farm", "kernelgen", "ptxopt", "search", "workers"):
        shutil.copytree(ROOT / name, project.folder / name, symlinks=True, ignore=shutil.ignore_patterns("*.pyc"))
    project.spec(name="cloned")
    submit = "ray job submit --address http://127.0.0.1:8265 --working-dir ."
    head.run(f"cd /tmp/whole && {submit} -- python -m farm.launch tune spec.toml")
    assert json.loads(head.run("farm best cloned --json"))[0]["config"] == {"MICROSECONDS": 300}


@pytest.mark.parametrize("name", ["cluster.yaml", "cluster-gpu.yaml"])
def test_cluster_files_meet_rays_schema(name):
    config = prepare_config(yaml.safe_load((ROOT / "configs" / name).read_text()))
    validate_config(config)
    assert config["max_workers"] == len(config["provider"]["worker_ips"])

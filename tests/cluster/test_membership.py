"""Nodes that join, differ and die during a run. The second host sees none of the head's files."""

import json

import numpy as np
import pytest

from tests.support import tools
from tests.support.cluster.hosts import HOME
from tests.support.project import DOUBLE_ARGS, KERNELS, Project, matching, named, wait_until

ADDRESS = "10.77.0.1:6379"
START = "ray start --num-cpus 1 --object-store-memory 200000000 --disable-usage-stats"
# Ray would take 15 s to notice that a node has gone.
IMPATIENT = {f"RAY_health_check_{key}": value for key, value in (("period_ms", "500"), ("timeout_ms", "2000"))}


@pytest.fixture(scope="module")
def head(hosts):
    hosts[0].run(f"{START} --head --include-dashboard false", **IMPATIENT)
    return hosts[0]


def count(head, condition):
    sql = f"SELECT count(*) FROM farm_log WHERE purpose = 'search' AND {condition}"
    return int(head.run(f'psql -At {head.db} -c "{sql}" || echo 0'))


def sandboxes(host):
    return matching(host.processes(), lambda process: "farm.workers.sandbox" in " ".join(process.cmdline()))


def test_a_node_joins_works_and_dies(head, hosts):
    second, project = hosts[1], Project(head.path(HOME))
    project.write("inc/factor.h", "#define FACTOR 2\n")
    project.write("own.c", "#include <factor.h>\n" + (KERNELS / "paced.c").read_text().replace("2 * x", "FACTOR * x"))
    np.save(project.folder / "x.npy", np.arange(5_000_000, dtype=np.float32))  # more than one chunk
    keys = {
        "flags": ["-Iinc"],
        "shapes": [{"N": 5_000_000}],
        "args": [DOUBLE_ARGS[0], DOUBLE_ARGS[1] | {"file": "x.npy"}],
    }
    project.spec("own.c", params={"MICROSECONDS": [20_000, *range(50_000, 50_069)]}, **keys)
    tuning = head.start(f"farm tune spec.toml --json --address {ADDRESS} --db {head.db}")
    wait_until(lambda: count(head, "true"), what="the first trial")
    second.run(f"{START} --address {ADDRESS}")
    wait_until(lambda: count(head, "conditions ->> 'node' = 'second'"), what="a trial on the new node")
    named(second.processes(), "raylet")[0].kill()
    stdout, stderr = tuning.communicate(timeout=180)
    assert tuning.returncode == 0, stderr
    assert "lost second" in stderr
    assert json.loads(stdout)[0]["config"] == {"MICROSECONDS": 20_000}
    assert count(head, "status = 'ok'") == count(head, "true") == 70
    for host in hosts:
        wait_until(lambda host=host: not sandboxes(host), 10)


def test_tune_outlasts_a_head_that_restarts(head):
    """Before a node with another compiler joins: that one would not come back."""
    Project(head.path(HOME)).spec(name="outlasts", params={"MICROSECONDS": list(range(20_000, 20_040))})
    tuning = head.start(f"farm tune spec.toml --json --trials 30 --address {ADDRESS} --db {head.db}")
    wait_until(lambda: count(head, "kernel = 'outlasts'") > 3, what="some trials")
    for process in named(head.processes(), "gcs_server", "raylet"):
        process.kill()
    head.run(f"{START} --head --include-dashboard false", **IMPATIENT)
    stdout, stderr = tuning.communicate(timeout=180)
    assert (tuning.returncode, "Tuning goes on" in stderr) == (0, True), stderr
    assert json.loads(stdout)[0]["confirmed"] and count(head, "kernel = 'outlasts'") == 30


def test_each_model_gets_its_own_search_and_winner(head, hosts):
    tools.require("clang")
    hosts[1].run(f"{START} --address {ADDRESS}", CC="clang")
    project = Project(head.path(HOME))
    source = "#ifdef __clang__\n#define MICROSECONDS (1200 - X)\n#else\n#define MICROSECONDS X\n#endif\n"
    project.write("own.c", source + (KERNELS / "paced.c").read_text())
    project.spec("own.c", name="mixed", reference=None, params={"X": [600, 300, 900]})
    results = json.loads(head.run(f"farm tune spec.toml --json --address auto --db {head.db}"))
    assert sorted(result["config"]["X"] for result in results) == [300, 900]
    assert count(head, "kernel = 'mixed'") == 6
    assert count(head, "toolchain LIKE '%clang%' AND conditions ->> 'node' = 'second'") == 3
    findings = json.loads(head.run(f"farm doctor --json --address {ADDRESS}"))
    assert sum("1 cores build with" in each["detail"] for each in findings if each["subject"] == "c") == 2

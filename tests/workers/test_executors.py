"""One suite for both executors: local processes, and the actors of a Ray cluster."""

import json
import os
import re
import signal
import time

import psutil
import pytest

from tests.support import tools
from tests.support.cluster import lone_cluster
from tests.support.kernel_specs import FAULTS, faulty_spec
from tests.support.project import FARM, Project, matching, named, stored, values, wait_until

SLOW = {"MICROSECONDS": list(range(20_000, 20_018))}
WORKER = r"^ray::FarmWorker|workers\.executors\.local_worker"


class Local(Project):
    ending_s = 0  # for its processes to end, after a command has


class OnRay(Project):
    ending_s = 10

    def __init__(self, folder, cluster):
        super().__init__(folder)
        self._cluster = cluster

    def start(self, *arguments, program=FARM, env=None):
        if arguments[0] != "tune":
            return super().start(*arguments, program=program, env=env)
        program, env = [*self._cluster.enter, *program], self._cluster.environment
        return super().start(*arguments, "--address", lone_cluster.ADDRESS, program=program, env=env)

    def processes(self):
        """With those on the cluster that are not Ray's own."""
        there = set(self._cluster.owner.processes()) - self._cluster.its_own
        is_idle = re.compile(r"^ray::IDLE|default_worker\.py").search
        return super().processes() + matching(there, lambda each: not is_idle(" ".join(each.cmdline())))


@pytest.fixture(scope="module")
def cluster(module_project):
    if reason := lone_cluster.lacking():
        tools.lacking(reason)
    with lone_cluster.LoneCluster(["--num-cpus 2"], module_project.env) as cluster:
        cluster.owner, cluster.its_own = module_project, set(module_project.processes())
        yield cluster


@pytest.fixture(params=["local", "ray"])
def project(request, tmp_path):
    with (
        Local(tmp_path) if request.param == "local" else OnRay(tmp_path, request.getfixturevalue("cluster")) as project
    ):
        yield project


def await_trials(project, count):
    wait_until(lambda: stored(project)[0][0] >= count, what=f"{count} trials")


def test_a_run_goes_on_past_every_fault_and_no_wrong_candidate_wins(project):
    # The last works until it has been called often, which only happens among the finalists.
    faults = [fault for fault in FAULTS if fault not in ("daemon", "floods")]
    done = project.farm("tune", faulty_spec(project, [*faults, "late_crash"]), "--json")
    (result,) = json.loads(done.stdout)
    assert (result["config"], result["speedup"]) == ({"FAULT": "none"}, 1)
    trials = project.json("trials")
    assert trials[0]["config"] == {"FAULT": "none"}
    last = {trial["config"]["FAULT"]: trial["status"] for trial in trials}
    assert last == {fault: FAULTS[fault][0] for fault in faults} | {"late_crash": "crash"}
    assert all((trial["time_ms"] is None) == (trial["status"] != "ok") for trial in trials)
    assert project.json("best") == [result]
    project.await_end(project.ending_s)


def test_after_kill_9_nothing_is_left_or_lost(project):
    spec = project.spec(params=SLOW)
    process = project.start("tune", spec)
    await_trials(project, 5)
    wait_until(lambda: stored(project, "SELECT count(*) FROM farm_winners")[0][0])
    ours = {each.pid for each in project.processes()}
    assert not [each for each in psutil.net_connections() if each.pid in ours and each.status == "LISTEN"]
    process.kill()
    process.communicate()
    project.await_end(3 + project.ending_s)
    before = project.searched()
    assert 5 <= len(before) < 18
    assert project.json("best")[0]["confirmed"] is False
    project.farm("tune", spec)
    after = project.searched()
    assert after[: len(before)] == before
    assert sorted(values(after)) == SLOW["MICROSECONDS"]


def test_a_compiler_ends_even_if_its_sandbox_is_killed_first(project):
    """Ray kills an actor's children before the actor."""
    spec = project.spec("faulty.c", params={"FAULT": ["compiler_hangs"]}, measure={"timeout_s": 99})
    process = project.start("tune", spec)
    spinning = wait_until(lambda: matching(named(project.processes(), "as"), lambda each: each.cpu_times().user > 0.5))
    _, _, server, worker, *_ = spinning[0].parents()
    worker.suspend()
    server.kill()
    time.sleep(0.3)
    process.kill()
    worker.kill()
    process.communicate()
    project.await_end(3 + project.ending_s)


@pytest.mark.parametrize("fault", ["compiler_hangs", "hangs"])
def test_kill_9_also_ends_a_hanging_compiler_or_candidate(project, fault):
    process = project.start(
        "tune", project.spec("faulty.c", params={"FAULT": ["none", fault]}, measure={"timeout_s": 99})
    )
    await_trials(project, 1)
    time.sleep(1)
    process.kill()
    process.communicate()
    project.await_end(3 + project.ending_s)


def test_a_killed_workers_jobs_are_run_again(project):
    process = project.start("tune", project.spec(params=SLOW), "--json")
    await_trials(project, 3)
    (worker,) = matching(project.processes(), lambda each: re.search(WORKER, " ".join(each.cmdline())))
    worker.kill()
    stdout, stderr = process.communicate(timeout=120)
    assert (process.returncode, len(json.loads(stdout))) == (0, 1), stderr
    assert "its worker died" in stderr
    assert sorted(values(project.searched("--status", "ok"))) == SLOW["MICROSECONDS"]


def test_ctrl_c_shows_the_best_so_far(project):
    spec = project.spec("faulty.c", params={"FAULT": ["none", "hangs"]}, measure={"timeout_s": 200})
    process = project.start("tune", spec, "--json")
    await_trials(project, 1)
    os.killpg(process.pid, signal.SIGINT)
    stdout, stderr = process.communicate(timeout=15)
    assert (process.returncode, "Traceback" in stderr) == (130, False)
    assert json.loads(stdout) == project.json("best")
    assert stored(project, "SELECT outcome FROM farm_runs") == [("interrupted",)]
    project.await_end(2 + project.ending_s)

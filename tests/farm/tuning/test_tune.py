"""`farm tune` from end to end."""

import os
import socket
import sys

import psutil
import pytest

from tests.support.project import KERNELS, stored, values


def test_what_is_known_is_kept_and_what_is_stale_is_not(project):
    def tune(*microseconds):
        (result,) = project.json("tune", project.spec(params={"MICROSECONDS": microseconds}, reference=None))
        assert project.json("best") == [result]
        return result["config"]["MICROSECONDS"], sorted(values(project.searched("--run", stored(project, runs)[0][0])))

    runs = "SELECT max(id) FROM farm_runs"
    assert tune(900, 600) == (600, [600, 900])
    assert tune(1200, 900, 600, 300) == (300, [300, 1200])
    assert tune(900, 600) == (600, [])
    project.write("paced.c", (KERNELS / "paced.c").read_text().replace("+ MICROSECONDS", "+ 1500 - MICROSECONDS"))
    assert tune(900, 600) == (900, [600, 900])
    project.write("paced.c", "void twice(void) { oops }")
    assert "oops" in project.farm("tune", "spec.toml", status=1).stderr
    done = project.farm("best")
    assert ("MICROSECONDS=900" in done.stdout, "found nothing that works" in done.stderr) == (True, True)


def test_budgets_are_for_each_shape_and_twins_are_measured_once(project):
    spec = project.spec(params={"MICROSECONDS": [500], "UNUSED": range(9)}, shapes=[{"N": 10}, {"N": 20}])
    results = project.json("tune", spec, "--trials", 4, "--strategy", "tpe", "--seed", 7)
    assert [(result["shape"], result["config"]["UNUSED"]) for result in results] == [({"N": 10}, 0), ({"N": 20}, 0)]
    query = "SELECT count(*), count(DISTINCT samples_ms), seed FROM farm_log WHERE purpose = 'search' GROUP BY shape"
    assert stored(project, query) == [(4, 1, 7)] * 2


def test_a_time_budget_ends_the_search(project):
    project.json("tune", project.spec(params={"MICROSECONDS": range(100, 90_000)}), "--time", "3s")
    query = "SELECT 86400 * julianday(created_at) FROM farm_trials WHERE purpose = 'search' ORDER BY id"
    times = [seconds for (seconds,) in stored(project, query)]
    # Only those that were in flight may end later. How much later depends on the host.
    in_flight = min(len(os.sched_getaffinity(0)), 8) + 2
    assert sum(seconds > times[0] + 3 for seconds in times) <= in_flight


def test_a_candidate_that_is_on_the_device_when_time_is_up_is_stored(project):
    spec = project.spec("faulty.c", params={"FAULT": ["none", "hangs"]}, measure={"timeout_s": 6})
    project.farm("tune", spec, "--time", "5s")
    assert [trial["status"] for trial in project.searched()] == ["ok", "timeout"]


def test_two_farms_share_a_store(project):
    specs = [project.spec(file=f"{name}.toml", name=name) for name in ("one", "other")]
    processes = [project.start("tune", spec) for spec in specs]
    assert [process.communicate(timeout=120) and process.returncode for process in processes] == [0, 0]
    assert [(each["kernel"], values([each])) for each in project.json("best")] == [("one", [300]), ("other", [300])]


SCRIPT = """
import asyncio, db, farm
async def main():
    (result,) = farm.tune("spec.toml", trials=3)
    assert result == farm.best("twice")[0] and result.config == {"MICROSECONDS": 300}
asyncio.run(main())
import search, records
assert (db.MINE, search.MINE, records.MINE) == (1, 1, 1)
try:
    farm.best("absent")
except farm.NoResultError:
    print("fine")
"""


def test_a_users_modules_of_our_names_change_nothing(project):
    for name in ("db.py", "search.py", "records.py", "workers/__init__.py"):
        project.write(name, "MINE = 1\n")
    project.write("reference.py", "import db, workers\ndef twice(x):\n    return x * (db.MINE + workers.MINE)\n")
    project.spec()
    assert project.farm(project.write("script.py", SCRIPT), program=[sys.executable]).stdout == "fine\n"
    assert project.json("tune", "spec.toml", program=[sys.executable, "-m", "farm"], env={"PYTHONPATH": "."})


class TestMissingThings:
    def test_compiler(self, project):
        assert "no C compiler" in project.farm("tune", project.spec(), status=2, env={"PATH": "/absent"}).stderr

    def test_gpu(self, project):
        spec = project.spec(target="cuda", launch={"grid": 1, "block": 1})
        assert "no GPU" in project.farm("tune", spec, status=2, env={"CUDA_VISIBLE_DEVICES": ""}).stderr

    def test_cores(self, project):
        spec = project.spec(measure={"threads": psutil.cpu_count() + 1})
        assert "measure.threads" in project.farm("tune", spec, status=2).stderr

    def test_store(self, project):
        for db, cause in (("postgresql://u:hunter2@127.0.0.1:1/x", "refused"), ("no/folder/x.db", "does not exist")):
            stderr = project.farm("tune", project.spec(), "--db", db, status=2).stderr
            assert cause in stderr
            assert "hunter2" not in stderr
        assert project.processes() == []

    @pytest.mark.parametrize(
        ("content", "cause"),
        [("raise ModuleNotFoundError(name=__name__)", "is not installed"), ("import numpy.gone", "fails to import")],
    )
    def test_extras(self, project, content, cause):
        for name in ("ray", "psycopg"):
            project.write(f"hidden/{name}.py", f"open('{project.folder}/imported', 'w')\n{content}")
        hidden = {"PYTHONPATH": str(project.folder / "hidden")}
        project.farm("tune", project.spec(), "--trials", 1, env=hidden)
        assert not (project.folder / "imported").exists()
        findings = {each["subject"]: each["detail"] for each in project.json("doctor", env=hidden) if not each["ok"]}
        for extra, option in (("cluster", "--address=127.0.0.1:1"), ("postgres", "--db=postgresql://127.0.0.1:1/x")):
            for text in (findings[extra], project.farm("tune", "spec.toml", option, status=2, env=hidden).stderr):
                assert (cause in text, f"pip install '.[{extra}]'" in text) == (True, True), text

    def test_cluster(self, project):
        with socket.socket() as unused:
            unused.bind(("127.0.0.1", 0))
            address = f"127.0.0.1:{unused.getsockname()[1]}"
            stderr = project.farm("tune", project.spec(), "--address", address, status=2).stderr
        assert f"cannot reach the Ray cluster at {address}" in stderr

    @pytest.mark.parametrize(
        "option", ["--trials 0", "--time soon", "--strategy best", "--shape N", "--shape N=1.5", "--device cuda"]
    )
    def test_bad_option(self, project, option):
        done = project.farm("tune", project.spec(), "--json", *option.split(), status=2)
        assert (option.split()[0] in done.stderr, done.stdout) == (True, "")
        assert not (project.folder / "farm.db").exists()

"""Answers are never silently stale, and `forget` brings back the one before."""

import re
import subprocess
import sys

import numpy as np
import pytest

import farm
from farm.targets.selection import matches
from tests.support.project import KERNELS

PACED = (KERNELS / "paced.c").read_text()
SCALED = "#include <gain.h>\nvoid twice(float *y, const float *x) { for (int i = 0; i < N; i++) y[i] = GAIN * x[i]; }"
TWO_SHAPES = [{"N": 16}, {"N": 32}]


def gain(project, farm_here, *options):
    farm_here("export", "twice", "--shape", "N=16", "--to", "out", *options)
    return farm.load(project.folder / "out")(np.ones(16, np.float32))[0]


def test_a_header_outside_the_spec_is_part_of_the_key(project, farm_here, monkeypatch):
    monkeypatch.setenv("CPATH", str(project.write("include/gain.h", "#define GAIN 2\n").parent))
    project.write("own.c", SCALED)
    first, _ = farm_here("tune", spec := project.spec("own.c", reference=None, shapes=TWO_SHAPES))
    project.write("include/gain.h", "#define GAIN 3\n")
    assert "gain.h has changed since" in project.farm("best").stderr
    farm_here("tune", spec, "--shape", "N=16")
    assert (gain(project, farm_here), gain(project, farm_here, "--version", first["version"])) == (3, 2)
    assert "only an earlier version" in project.farm("best", "--shape", "N=32", status=1).stderr
    project.write("include/gain.h", "#define GAIN 2\n")
    farm_here("tune", spec, "--shape", "N=16")
    assert (gain(project, farm_here), len(project.searched())) == (2, 3)


def test_a_file_that_the_reference_opens_is_part_of_the_key(project, farm_here):
    project.write("own.c", SCALED.replace("#include <gain.h>", ""))
    source = "def f(x):\n    open('log', 'a').write('.')\n    return x * float(open('factor' + str(x.size)).read())\n"
    project.write("own.py", source)
    spec = project.spec("own.c", reference="own.py:f", params={"GAIN": [2, 3]}, shapes=[{"N": 16}])
    for factor, trials in ((2, 2), (2, 2), (3, 4)):
        project.write("factor16", str(factor))
        assert (farm_here("tune", spec)[0]["config"], len(project.searched())) == ({"GAIN": factor}, trials)


def test_earlier_versions_and_namesakes_are_named_and_can_be_chosen(project, farm_here):
    spec = project.spec(params={"MICROSECONDS": [300]}, shapes=TWO_SHAPES)
    old = farm_here("tune", spec)[0]["version"]
    farm_here("export", "twice", "--to", "out")
    assert project.farm("best").stderr == ""
    project.write("paced.c", PACED + "/* a comment */")
    assert "paced.c has changed since" in project.farm("export", "twice", "--to", "out").stderr
    farm_here("tune", spec, "--shape", "N=16")
    assert f"N=32 (--version {old})" in project.farm("best", "--shape", "N=32", status=1).stderr
    assert "would drop: N=32" in farm_here("export", "twice", "--to", "out", status=2)
    assert [each["shape"] for each in farm.best(version=old[:6], db="farm.db")] == TWO_SHAPES
    farm_here("best", "--version", "nonsense", status=1)

    project.write("other.c", PACED)
    other = project.spec("other.c", "other.toml", params={"MICROSECONDS": [300]})
    assert f"{spec} has the name 'twice' too" in project.farm("tune", other).stderr
    assert f"{spec} has that name too" in project.farm("best").stderr


def test_a_space_in_which_nothing_works_hides_no_winner(project, farm_here):
    (winner,) = farm_here("tune", project.spec("faulty.c", params={"FAULT": ["none"]}))
    assert farm_here("tune", project.spec("faulty.c", params={"FAULT": ["half"]}), status=1) == []
    assert farm_here("best") == [winner]


def test_forget(project, farm_here, store_url, monkeypatch):
    def best():
        return farm_here("best")[0]["config"]["MICROSECONDS"]

    monkeypatch.setenv("FARM_DB", store_url)
    for values in ([900], [900, 600]):
        farm_here("tune", project.spec(params={"MICROSECONDS": values}))
    project.write("paced.c", PACED + "/* a comment */")
    (edited,) = farm_here("tune", project.spec(params={"MICROSECONDS": [300]}))
    assert re.search(
        r"twice N=1000 on .*: \d+ trials, and the winner\n.*--yes", farm_here("forget", "--run", 3, status=2)
    )
    assert best() == 300
    farm_here("forget", "twice", "--version", edited["version"], "--yes")
    assert best() == 600
    farm_here("forget", "--run", 2, "--yes")
    assert (best(), {trial["run"] for trial in farm_here("trials")}) == (900, {1})
    farm_here("export", "twice", "--to", "out")
    assert b"#define MICROSECONDS 900" in (project.folder / "out" / "kernel.c").read_bytes()

    for name, rows in (("a.csv", "16,4,ok\n32,3,ok\n"), ("b.csv", "8,1,ok\n")):
        farm_here("import", project.write(name, f"B,time_ms,status\n{rows}"), "--kernel", "m", "--device", "gpu")
    assert farm_here("best", "m")[0]["config"] == {"B": 8}
    farm_here("forget", "--run", farm_here("trials", "m")[-1]["run"], "--yes")
    assert farm_here("best", "m")[0]["config"] == {"B": 32}
    farm_here("forget", "--run", 99, "--yes", status=1)


def test_nearest_keeps_to_the_constraints(project, farm_here):
    keys = {"params": {"MICROSECONDS": [900, 300]}, "constraints": ["N % 2 == 0 or MICROSECONDS > 500", "N < 5000"]}
    farm_here("tune", project.spec(**keys))
    found = [farm_here("best", "--shape", f"N={size}", "--nearest")[0] for size in (1002, 1001)]
    assert [(each["config"]["MICROSECONDS"], each["confirmed"]) for each in found] == [(300, True), (900, False)]
    assert farm_here("best", "--shape", "N=6000", "--nearest", status=1) == []


@pytest.mark.parametrize(
    ("wanted", "name", "is_found"),
    [
        ("NVIDIA L4", "NVIDIA L40S", False),
        ("A10", "NVIDIA A100-SXM4-80GB", False),
        ("a100", "NVIDIA A100-SXM4-80GB", True),
        ("A100 sxm4", "NVIDIA A100-SXM4-80GB", True),
        ("emulator:sm_90", "emulator:sm_90", True),
        ("-", "NVIDIA A100-SXM4-80GB", False),
    ],
)
def test_a_device_is_matched_by_whole_words(wanted, name, is_found):
    assert matches(wanted, "cuda", name) == is_found


URL = "postgresql://user:hunter2@127.0.0.1:1/farm"


@pytest.mark.parametrize("arguments", [[URL], ["tune", "s.toml", "--trials", URL], ["tune", URL], ["best", "-db", URL]])
def test_no_error_repeats_a_password(project, arguments):
    assert "hunter2" not in project.farm(*arguments, status=2).stderr


def test_no_code_that_the_farm_runs_sees_a_password(project):
    project.write("cc", f'#!/bin/sh\nenv >> {project.folder}/seen\nexec cc "$@"\n').chmod(0o755)
    dump = f"env >> {project.folder}/seen; echo by %s >> {project.folder}/seen"
    project.write("own.py", f"import os\nos.system('{dump % 'reference'}')\ndef f(x):\n    return 2 * x\n")
    loading = f'#include <stdlib.h>\n__attribute__((constructor)) void look(void) {{ system("{dump % "kernel"}"); }}\n'
    project.write("own.c", loading + PACED)
    spec = project.spec("own.c", reference="own.py:f", params={"MICROSECONDS": [1]})
    secrets = {
        "FARM_DB": URL,
        "DATABASE_URL": URL,
        "PGPASSWORD": "hunter2",
        "DB_PASS": "hunter2",
        "CC": str(project.folder / "cc"),
    }
    for command in (["tune", spec, "--db", "farm.db"], ["run", spec, "--debug"]):
        project.farm(*command, env=secrets)
    seen = (project.folder / "seen").read_text()
    assert [word in seen for word in ("by reference", "by kernel", "LC_ALL=C", "hunter2")] == [True, True, True, False]


HOLDER = """
import sys
from farm.workers import locks
with locks.device_lock("cpu"):
    print(flush=True)
    sys.stdin.read()
"""


@pytest.mark.parametrize("command", ["tune", "run"])
def test_a_farm_that_waits_for_a_device_says_who_has_it(project, command):
    with subprocess.Popen([sys.executable, "-c", HOLDER], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        holder.stdout.readline()
        process = project.start(command, project.spec(params={"MICROSECONDS": [1]}))
        assert f"process {holder.pid} of " in next(line for line in process.stderr if "waiting for" in line)
    process.communicate()
    assert process.returncode == 0

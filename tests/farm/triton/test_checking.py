"""`farm check` on Triton scripts, and `pytest --farm-device`."""

import importlib.util
import json
import random
import sys

import pytest

from tests.mutants.triton_scores import KINDS, SCRIPT, faults_of, is_found
from tests.support.project import KERNELS

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="needs Triton")

SCRIPTS = KERNELS / "triton"


def statuses(report, *names):
    return {tuple(each["config"][name] for name in names): each["status"] for each in report["checks"]}


def test_one_planted_bug_of_each_kind_is_found_and_the_twins_of_the_rest_pass(project):
    names = random.Random(0).sample(sorted(KINDS), len(KINDS))
    faulty = list({KINDS[name]: name for name in names if KINDS[name] != "deadlock"}.values())
    faulty += {"load_without_mask"} - set(faulty)  # its line is in an inlined function
    sound = [name for name in names if name not in faulty][:4]
    done = project.farm("check", SCRIPT, "--json", "--", *faulty, *(f"{name}:sound" for name in sound), status=1)
    report = json.loads(done.stdout)
    assert [name for name in faulty if not is_found(name, report)] == []
    assert [name for name in sound if faults_of(name, report)] == []
    assert not report["script_failed"] and not report["unchecked"]


def test_unusual_kernels_and_ordinary_cuda_code_pass(project):
    both = "".join(f"runpy.run_path({str(SCRIPTS / name)!r})\n" for name in ("cuda_code.py", "unusual.py"))
    printed = project.farm("check", project.write("both.py", f"import runpy\n{both}")).stdout
    assert "all as on a GPU" in printed and printed.endswith("9 kernels, 15 checks: 15 ok\n")


def test_what_does_not_fit_is_listed_and_what_cannot_run_is_unchecked(project):
    devices = ["--device", "emulator:sm_86", "--device", "emulator:sm_90"]
    done = project.farm("check", SCRIPTS / "limits.py", *devices, "--json", "--", 8, 64, 16)
    found = [each["status"] for each in json.loads(done.stdout)["checks"]]
    assert found == ["excluded", "does_not_fit", "ok", "excluded", "unchecked", "unchecked"]
    assert done.stderr.count("the product is right") == 2


def test_a_project_runs_its_own_tests(project):
    project.write("conftest.py", "import torch\nassert torch.cuda.get_device_capability() == (8, 6)")
    project.write(
        "test_it.py",
        f"""
import runpy, sys

def run(name, *arguments):
    sys.argv[1:] = arguments
    runpy.run_path({str(SCRIPTS)!r} + "/" + name)

def test_overrun_in_one_config(capsys):
    run("in_place.py", "200")
    assert capsys.readouterr().out == "200 True 32 False\\n"

def test_none_fits():
    run("limits.py", "64")

def test_against_a_reference():
    run("space.py")

def test_sound():
    run("limits.py", "16")
""",
    )
    pytest_program = [sys.executable, "-m", "pytest", "-p", "farm.pytest_plugin", "-rfp", "--tb=short"]
    printed = project.farm("--farm-device", "emulator:sm_86", program=pytest_program, status=1).stdout
    assert "3 failed, 1 passed" in printed and "PASSED test_it.py::test_sound" in printed
    assert "AssertionError" not in printed  # the tensors were touched once, by a sound config
    for part in ("in_place.py:30: it writes out of bounds", "fits emulator:sm_86", "disagrees with the reference"):
        assert part in printed


def test_the_plugin_loads_nothing_heavy(project):
    code = "import sys, farm.pytest_plugin; print({'torch', 'triton', 'numpy', 'pydantic', 'typer'} & set(sys.modules))"
    assert project.farm("-c", code, program=[sys.executable]).stdout == "set()\n"

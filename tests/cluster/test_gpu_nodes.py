"""Two Ray nodes with two GPU models, on the stand-in driver."""

import json
import os
import shutil
import tempfile

import pytest

from ptxopt.emulator import native
from tests.support import standin
from tests.support.kernel_specs import split_k_spec
from tests.support.project import KERNELS, ROOT, Project

START = "ray start --num-cpus 1 --object-store-memory 200000000 --disable-usage-stats"
CHECK = """import beside
def draw(M, K, rng):
    return {"p": {"a": rng.random((M, K))}}
def close(got, expected):
    return abs(got["y"] - expected["y"]).max() < beside.TOLERANCE
"""


@pytest.fixture
def cache():
    """The stand-in finds a cubin's PTX in the build cache, so the hosts share that, and nothing else."""
    native.runtime()
    with tempfile.TemporaryDirectory(dir="/var/tmp") as folder:
        yield shutil.copytree(os.environ["FARM_CACHE"], folder, dirs_exist_ok=True)


def test_from_spec_to_best(cache, hosts):
    head, second = hosts
    ampere = standin.environment("Ampere:sm_86,Ampere:sm_86,Undeclared:sm_90", FARM_CACHE=cache)
    head.run(f"{START} --head --include-dashboard false --num-gpus 2", **ampere)
    turing = standin.environment("Turing:sm_75", FARM_CACHE=cache)
    second.run(f"{START} --address {head.address}:6379 --num-gpus 1", **turing)
    tune = f"farm tune {ROOT}/configs/stencil_cuda.toml --shape H=8,W=64 --trials 8 --address auto"
    results = json.loads(head.run(f"{tune} --json --db {head.db}"))
    assert sorted((result["device"], result["evidence"]) for result in results) == [
        ("Ampere", "measured"),
        ("Turing", "measured"),
    ]
    assert json.loads(head.run(f"farm best --device turing --json --db {head.db}")) == [
        r for r in results if r["device"] == "Turing"
    ]
    trials = json.loads(head.run(f"farm trials --json --db {head.db}"))
    assert {trial["status"] for trial in trials} == {"ok"}
    assert sum(trial["purpose"] == "search" for trial in trials) == 16
    assert {(trial["device"], trial["conditions"]["node"]) for trial in trials} == {
        ("Ampere", "head"),
        ("Turing", "second"),
    }
    assert any(trial["transforms"] for trial in trials)

    # These files are on the head alone, and the function `verify` runs on both nodes.
    project = Project(head.path("/tmp/split"))
    project.write("beside.py", "TOLERANCE = 1e-4")
    project.write("check.py", CHECK)
    split_k_spec(project, params={"SPLIT": [2], "FAULT": [0, 1]}, inputs="check.py:draw", verify="check.py:close")
    results = json.loads(head.run(f"farm tune /tmp/split/spec.toml --address auto --json --db {head.db}"))
    assert [(each["config"]["FAULT"], "inputs_4" in each["checked_on"]) for each in results] == [(0, True)] * 2

    # So is this script. It runs on the emulator, and its workers last from one key to the next.
    project.write("in_place.py", (KERNELS / "triton/in_place.py").read_text())
    tune = f"farm tune /tmp/split/in_place.py --device emulator:sm_80 --address auto --json --db {head.db} -- 1000 300"
    assert [(each["shape"]["n"], each["config"]["MASKED"]) for each in json.loads(head.run(tune))] == [
        (1000, True),
        (300, True),
    ]

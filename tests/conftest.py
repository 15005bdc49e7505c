import json
import os
import random
import re
import signal
from pathlib import Path

import pytest
from hypothesis import settings

from farm.cli import app
from tests.support import standin, tools
from tests.support.cluster import postgres
from tests.support.project import Project

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


# Farms on one machine take turns on its CPU, so these would hold up each other's deadlines.
TIMING_ON_THE_CPU = [
    f"test_{name}"
    for name in "commands compile cpu executors faults generated install spec store sweep targets tune".split()
    + "winners versions overwriting builds released docs user_functions from_python python".split()
    + "tune_kernel cpp calls".split()
]


def pytest_addoption(parser):
    parser.addoption("--share", metavar="SEED", help="run only a seeded tenth of the tests in tests/slow.txt")


def _keep_a_share(config, items, seed):
    lines = Path(__file__).with_name("slow.txt").read_text().splitlines()
    slow = re.compile("|".join(line for line in lines if line and not line.startswith("#")))
    listed = [item for item in items if slow.search(item.nodeid) and not item.get_closest_marker("gpu")]
    left_out = set(listed) - set(random.Random(seed).sample(listed, round(len(listed) / 10)))
    config.hook.pytest_deselected(items=list(left_out))
    items[:] = [item for item in items if item not in left_out]


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    """When the tests are run in parallel, each file stays in one process, and those above all in the same one."""
    if seed := config.getoption("share"):
        _keep_a_share(config, items, seed)
    # The cluster's tests hold the CPU too. As the smallest files they are handed out last, so the sweeps go first.
    items.sort(key=lambda item: item.path.stem != "test_sweep")
    for item in items:
        item.add_marker(pytest.mark.xdist_group("cpu" if item.path.stem in TIMING_ON_THE_CPU else item.path.stem))


@pytest.fixture(scope="session", autouse=True)
def _environment(tmp_path_factory):
    os.environ.update(RAY_USAGE_STATS_ENABLED="0", RAY_USAGE_STATS_REPORT_URL="disabled")
    os.environ["FARM_CACHE"] = str(tmp_path_factory.mktemp("cache"))
    for name in ("FARM_DB", "FARM_DEVICE", "RAY_ADDRESS", "CC"):
        os.environ.pop(name, None)


@pytest.fixture
def project(tmp_path):
    with Project(tmp_path) as project:
        yield project


@pytest.fixture
def farm_here(project, monkeypatch, capsys):
    """Runs a command with --json in this process, which spares its imports. Returns the JSON, or else the error."""
    monkeypatch.chdir(project.folder)
    monkeypatch.setattr(signal, "signal", lambda *_: None)

    def run(*arguments, status=0):
        found = app.main([*map(str, arguments), "--json"])
        output = capsys.readouterr()
        assert found == status, output.err
        return output.err if status == 2 else json.loads(output.out or "null")

    return run


@pytest.fixture(scope="module")
def module_project(tmp_path_factory):
    with Project(tmp_path_factory.mktemp("project")) as project:
        yield project


@pytest.fixture(params=["standin", pytest.param("gpu", marks=pytest.mark.gpu)])
def gpu(request):
    """The environment of a process that has a GPU: the stand-in driver's, or under `make gpu` this machine's."""
    return standin.environment() if request.param == "standin" else {}


@pytest.fixture(scope="session")
def postgres_server():
    tools.require_postgres()
    with postgres.Server() as server:
        yield server


@pytest.fixture(params=["sqlite", "postgres"])
def store_url(request, tmp_path):
    """An empty store of each kind."""
    if request.param == "sqlite":
        return str(tmp_path / "farm.db")
    return request.getfixturevalue("postgres_server").new_database()

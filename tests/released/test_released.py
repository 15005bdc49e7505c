"""A store, a policy, exports, evidence and a model that the last release wrote give the answers that they gave it."""

import json
import platform
import subprocess
import sys
from pathlib import Path

import pytest

HERE = Path(__file__).parent


def require_same(found, released, where):
    """JSON objects may have gained keys since."""
    if isinstance(released, dict):
        for key, value in released.items():
            require_same(found[key], value, f"{where}.{key}")
    elif isinstance(released, list):
        for at, pair in enumerate(zip(found, released, strict=True)):
            require_same(*pair, f"{where}[{at}]")
    else:
        assert found == (pytest.approx(released, rel=1e-5) if isinstance(released, float) else released), where


@pytest.mark.skipif(platform.machine() != "x86_64", reason="the released binaries are for x86-64")
def test_released_files_give_the_same_answers(project):
    subprocess.run(["tar", "-xf", HERE / "files.tar.gz"], cwd=project.folder, check=True)
    found = json.loads(project.farm(HERE / "answers.py", program=(sys.executable, "-P")).stdout)
    require_same(found, json.loads((HERE / "answers.json").read_text()), "answers")


def test_the_released_store_has_a_status(project, farm_here):
    subprocess.run(["tar", "-xf", HERE / "files.tar.gz", "farm.db"], cwd=project.folder, check=True)
    runs = {run["name"]: run for run in farm_here("status")["runs"]}
    assert [runs["twice"][key] for key in ("state", "progress", "trials", "failed")] == ["done", 1, 4, 0]

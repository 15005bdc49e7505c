"""Installed away from the checkout, the farm tunes a user's spec."""

import shutil
import subprocess
import sys
import sysconfig
import venv

import pytest

from tests.support import tools
from tests.support.project import ROOT


def run(*command, cwd=None):
    done = subprocess.run(list(map(str, command)), cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_installed(project, tmp_path_factory, origin):
    tools.require("git")
    if not (ROOT / ".git").exists():
        tools.lacking("needs a git clone")
    work = tmp_path_factory.mktemp("install")
    files = run("git", "ls-files", "--cached", "--others", "--exclude-standard", cwd=ROOT).splitlines()
    for name in filter(lambda name: (ROOT / name).exists(), files):
        (work / "clone" / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, work / "clone" / name, follow_symlinks=False)
    pip, offline = [sys.executable, "-m", "pip"], ["--no-deps", "--no-build-isolation", "--no-index"]
    if origin == "wheel":
        run(*pip, "wheel", *offline, "--wheel-dir", work, work / "clone")
        source = next(work.glob("*.whl"))
    else:
        git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.com"]
        for command in (["init"], ["add", "."], ["commit", "-m", "All"]):
            run(*git, *command, cwd=work / "clone")
        source = f"git+file://{work}/clone"
    # The dependencies come from this environment, as a plain folder: its link to the checkout stays inert.
    venv.create(work / "venv", symlinks=True)
    packages = next((work / "venv").glob("lib/*/site-packages"))
    (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    run(work / "venv/bin/python", "-m", "pip", "install", *offline, "--ignore-installed", source)
    run("rm", "-r", work / "clone")
    code = "import farm.db, farm.workers; print(farm.db.__file__, farm.workers.__file__)"
    assert run(work / "venv/bin/python", "-c", code, cwd=work).count(str(packages)) == 2
    assert {path.parent.name for path in packages.glob("*/__init__.py")} == {"farm", "kernelgen", "ptxopt"}
    assert list(packages.glob("farm/targets/cuda/*.ptx"))
    project.write("db.py", "raise SystemExit('not this one')")
    (result,) = project.json("tune", project.spec(), program=[work / "venv/bin/farm"])
    assert result["config"] == {"MICROSECONDS": 300}

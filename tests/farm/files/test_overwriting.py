"""Without --force, no command replaces what is not its own unedited output."""

import json
import os
import re

import pytest

from tests.support.project import Project, toml

T1 = {
    "ConfigurationSpace": {"TuningParameters": [{"Name": "B", "Type": "int", "Values": "[1, 2]"}]},
    "KernelSpecification": {"Language": "CUDA", "KernelName": "k", "KernelFile": "k.cu", "Arguments": []}
    | {"GlobalSize": {"X": "1"}, "LocalSize": {"X": "1"}},
}
EVIDENCE = ["evidence", "twice", "--to", "proof", "--passes", 1, "--duration", "0.01s"]
WRITERS = [
    (["report", "--to", "r.html"], "r.html"),
    (["export", "twice", "--to", "out"], "out/kernel.c"),
    (["export", "twice", "--to", "out"], "out/kernel.json"),
    (EVIDENCE, "proof/evidence.md"),
    (EVIDENCE, "proof/evidence.json"),
    (["convert", "t1.json", "--to", "converted.toml"], "converted.toml"),
    (["sweep", "sweep.toml", "--summary", "s.json"], "s.json"),
]


@pytest.fixture(scope="module")
def store(module_project):
    for name in ("twice", "other"):
        module_project.farm("tune", module_project.spec(name=name, params={"MICROSECONDS": [20, 10]}))
    return (module_project.folder / "farm.db").read_bytes()


@pytest.fixture
def project(tmp_path, store):
    with Project(tmp_path) as project:
        project.write("farm.db", store)
        project.write("t1.json", json.dumps(T1))
        project.write("k.cu", "__global__ void k() {}")
        project.write(
            "sweep.toml",
            toml({"specs": [project.spec(params={"MICROSECONDS": [10]}).name], "time": "1m", "regression": 0.9}),
        )
        yield project


@pytest.mark.parametrize(("command", "name"), WRITERS, ids=[name for _, name in WRITERS])
def test_only_its_own_unedited_output_is_replaced(project, farm_here, command, name):
    path = project.write(name, "mine")
    assert "exists and is not" in farm_here(*command, status=2)
    assert path.read_text() == "mine"
    farm_here(*command, "--force")
    farm_here(*command)
    path.write_bytes(edited := path.read_bytes() + b"\n")
    assert f"{name} was edited" in farm_here(*command, status=2)
    assert path.read_bytes() == edited


def test_a_policy_replaces_only_a_policy_for_its_kernels(project, farm_here):
    assert "paced.c exists and is not a policy" in farm_here("train", "--to", "paced.c", "--time", "0.1s", status=2)
    for kernel, status in (("twice", 0), ("twice", 0), ("other", 2)):
        farm_here("train", kernel, "--to", "p.pt", "--time", "0.1s", status=status)


def test_another_kernels_output_and_the_store_are_kept(project, farm_here):
    farm_here("export", "other", "--to", "out")
    assert "holds the kernel other" in farm_here("export", "twice", "--to", "out", status=2)
    farm_here("evidence", "other", *EVIDENCE[2:])
    assert "is not the evidence of twice" in farm_here(*EVIDENCE, status=2)
    assert "the store itself" in farm_here("report", "--to", "farm.db", "--force", status=2)
    project.write("model/model.json", json.dumps({"format_version": 1, "files": []}))
    assert "holds a compiled model" in farm_here("export", "twice", "--to", "model", status=2)


def test_output_from_before_the_seals_is_replaced_unless_it_was_edited(project, farm_here):
    commands = [WRITERS[0][0], WRITERS[1][0], EVIDENCE]
    for command in commands:
        farm_here(*command)
    for name in ("r.html", "proof/evidence.md"):
        project.write(name, re.sub(rb"<!-- kernelfarm-sha256.*", b"", (project.folder / name).read_bytes()))
    for name in ("proof/evidence.json", "out/kernel.json"):
        written = json.loads((project.folder / name).read_text())
        project.write(name, json.dumps({key: value for key, value in written.items() if key not in ("seal", "sha256")}))
    source = project.write("out/kernel.c", "mine")
    os.utime(source, (0, source.stat().st_mtime + 60))
    assert "kernel.c was edited" in farm_here(*commands[1], status=2)
    os.utime(source, (0, 0))
    for command in commands:
        farm_here(*command)

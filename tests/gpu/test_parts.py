"""The part of `make gpu` that its rehearsal skips, since a bare host has no Ray."""

import json
import sys

from benchmarks import lone_cluster
from benchmarks.gpu.summary import Summary
from tests.support import standin, tools


def test_two_workers_on_ray(project):
    if reason := lone_cluster.lacking():
        tools.lacking(reason)
    Summary(project.folder, "ray").begin()
    part = [sys.executable, "-m", "benchmarks.gpu.parts"]
    project.farm("ray", project.folder, "--small", program=part, env=standin.environment())
    (figures,) = json.loads((project.folder / "summary.json").read_text())["ray"].values()
    assert (figures["trials"], figures["workers"][:17]) == (2, "2 x Stand-in 3090")

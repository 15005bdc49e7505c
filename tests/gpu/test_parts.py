"""The part of `make gpu` that its rehearsal skips, since a bare host has no Ray. It is run as a command."""

import json
import sys

from tests.support import standin, tools
from tests.support.cluster import lone_cluster


def test_two_workers_on_ray(project):
    if reason := lone_cluster.lacking():
        tools.lacking(reason)
    project.write("summary.json", json.dumps({"ray": {}}))
    part = [sys.executable, "-m", "benchmarks.gpu.parts"]
    project.farm("ray", project.folder, "--small", program=part, env=standin.environment())
    (figures,) = json.loads((project.folder / "summary.json").read_text())["ray"].values()
    assert (figures["trials"], figures["workers"][:17]) == (2, "2 x Stand-in 3090")

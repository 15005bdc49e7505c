"""A sweep on stand-in GPUs, beside another Ray job that takes and frees them at random."""

import tempfile

from benchmarks.report import benchmark, targets
from tests.support.cluster import lone_cluster
from tests.support.cluster.sharing import beside_a_rival
from tests.support.project import Project


@benchmark
def main(seconds: float = 240, gpus: int = 4, seed: int = 0) -> None:
    """The farm holds a GPU for as long as one of its processes has a context there, whatever Ray believes."""
    if reason := lone_cluster.lacking():
        raise SystemExit(reason)
    with tempfile.TemporaryDirectory() as folder, Project(folder) as project:
        outcome = beside_a_rival(project, gpus, seconds, seed)
    events = outcome.events
    print(
        f"{outcome.trials} trials; the farm took a GPU {events['context']} times, and the other job {events['rival']}"
    )
    targets.at_least("handovers between the two", outcome.handovers, int(seconds / 10))
    targets.at_most("times that both held a GPU", events["both"], 0)
    targets.at_most("exit status", abs(outcome.status), 0)

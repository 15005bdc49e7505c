"""The short form of `benchmarks.sweep.chaos`."""

from tests.support import tools
from tests.support.cluster import chaos
from tests.support.cluster.faults import Cluster

FAULTS = "killed_worker full_disk_of_a_node restarted_database frozen_node killed_coordinator cut_link".split()


def test_a_sweep_outlasts_faults():
    tools.require_hosts("psql")
    with Cluster() as cluster:
        chaos.prepare(cluster, 60)
        outcome = chaos.run(cluster, "chaos", 60, chaos.brief(FAULTS))
        harm = (outcome.status, outcome.missing, outcome.lost, outcome.doubled, outcome.misjudged, outcome.processes)
        assert harm == (0, 0, 0, 0, 0, 0), cluster.log()
        assert cluster.query("SELECT outcome FROM farm_sweeps") == ["done"]
    assert list(outcome.faults) == FAULTS
    assert outcome.winners == {size: size for size in chaos.SHAPES}

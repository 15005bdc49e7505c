"""The short form of benchmarks/chaos.py."""

from benchmarks import chaos
from benchmarks.faults import Cluster
from tests.support import network, postgres

FAULTS = "killed_worker full_disk_of_a_node restarted_database frozen_node killed_coordinator cut_link".split()


def test_a_sweep_outlasts_faults():
    network.require("psql")
    postgres.require()
    with Cluster() as cluster:
        chaos.prepare(cluster, 60)
        outcome = chaos.run(cluster, "chaos", 60, chaos.brief(FAULTS))
        harm = (outcome.status, outcome.missing, outcome.lost, outcome.doubled, outcome.misjudged, outcome.processes)
        assert harm == (0, 0, 0, 0, 0, 0), cluster.log()
        assert cluster.query("SELECT outcome FROM farm_sweeps") == ["done"]
    assert list(outcome.faults) == FAULTS
    assert outcome.winners == {size: size for size in chaos.SHAPES}

"""History, predictors and policies learn the objective that was tuned for. Here the slow configs are frugal."""

import statistics

import pytest

from farm.db import logs
from farm.db.database import Database
from farm.db.location import Location
from farm.db.run_storage import RunStorage
from farm.records.candidate import Candidate
from farm.records.device import DeviceType
from farm.records.job import Build
from farm.records.log import Subject
from farm.records.measurement import Measurement, Trial
from farm.records.task import Task, Winner
from farm.search.policy import file
from farm.search.policy.loading import caveat
from farm.search.space import Space
from farm.search.strategies import Knowledge
from farm.search.study import Study
from tests.support.simulation import DEVICE

VALUES = range(1, 9)
BUILD = Build("c", {"kernel.so": b""}, "cc", (), (), "code")


@pytest.fixture
def database(project):
    with Database(Location.parse(project.folder / "farm.db"), writable=True) as database:
        yield database


def tune_for(database, objective, sizes):
    storage, spec = RunStorage(database, "k", "grid", 0, {}), {"params": {"X": list(VALUES)}}
    for size in sizes:
        its = spec | {"measure": {"objective": objective, "threads": 1}}
        task = Task("k", objective, "c", {"N": size}, DeviceType(DEVICE, "gcc"), its)
        trials = [
            Trial(Candidate.of({"X": x}), "search", Measurement("ok", (size * x,), None, joules), f"code {x}")
            for x in VALUES
            for joules in [{"joules": [size / x**2]} if objective == "energy" else {}]
        ]
        winner = min(trials, key=lambda trial: trial.measurement.cost)
        storage.commit(storage.open_task(task), trials, Winner(winner, BUILD, trials[0]))


def test_history_and_predictions_follow_the_objective(database, farm_here):
    def history(objective):
        found = logs.history(database, Subject("k", {"N": 24}, DEVICE.name, objective=objective))
        return sorted((log.subject.shape["N"], log.fastest_first[0].candidate.config["X"]) for log in found)

    def predicted(*options):
        return farm_here("best", "k", "--shape", "N=24", "--predict", *options)[0]["config"]["X"]

    tune_for(database, "time", [8, 20, 28, 64])
    assert (history("energy"), predicted()) == ([], 1)
    tune_for(database, "energy", [16, 32])
    assert history("energy") == [(16, 8), (32, 8)]
    assert history("time") == [(size, 1) for size in (8, 16, 20, 28, 32, 64)]
    assert (predicted(), predicted("--version", "time")) == (8, 1)
    top = farm_here("trials", "k", "--version", "energy", "--shape", "N=16", "--top", 2)
    assert [each["config"]["X"] for each in top] == [8, 7]


def test_one_policy_learns_both_objectives(database, project, farm_here):
    tune_for(database, "time", [8, 16, 32])
    farm_here("train", "--to", "time.pt", "--hold-out", 0, "--time", "0.1s")
    tune_for(database, "energy", [8, 16, 32])
    farm_here("train", "--to", "both.pt", "--hold-out", 0)
    only_time, both = (file.load(project.folder / name) for name in ("time.pt", "both.pt"))
    assert "for energy" in caveat(only_time, "k", False, "energy") and caveat(both, "k", False, "energy") is None

    def first_proposals(objective):
        knowledge = Knowledge(Subject("k", {"N": 24}, DEVICE.name, objective=objective), policy=both)
        for seed in range(7):
            study = Study(Space({"X": [4, 1, 2, 3, 5, 6, 7, 8]}, [], {}), "rl", seed, 8, False, knowledge)
            study.ask()  # the default
            yield study.ask().config["X"]

    assert [statistics.mode(first_proposals(each)) for each in ("time", "energy")] == [1, 8]

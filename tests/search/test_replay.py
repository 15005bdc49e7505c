"""Searches of a recorded table, cold and with history."""

import dataclasses
import random
import statistics

import pytest

from farm.records.candidate import Candidate, Observation
from farm.records.table import Row, Table
from farm.search import strategies
from farm.search.replay import Replay, regret
from farm.search.strategies import Knowledge
from tests.support.tables import as_log, made_up

TABLE = made_up()
REPLAY = Replay(TABLE)


@pytest.mark.parametrize("strategy", strategies.NAMES)
def test_neither_the_order_of_rows_nor_untried_times_change_a_search(strategy):
    tried = [TABLE.rows[row] for row in REPLAY.run(strategy, 20, 3)]
    rows = [row if row in tried else Row(row.candidate, "ok", random.uniform(0.1, 9)) for row in TABLE.rows]
    rows.sort(key=lambda row: row.time_ms or 0)
    assert [rows[row] for row in Replay(dataclasses.replace(TABLE, rows=rows)).run(strategy, 20, 3)] == tried


@pytest.mark.parametrize("strategy", strategies.NAMES)
def test_tries_each_listed_sequence_once(strategy):
    sequences = [(), ("vec_ld",), ("vec_st", "vec_ld"), ("cache_cs", "maxnreg_64")]
    rows = [Row(Candidate.of({"A": a}, its), "ok", a + len(its)) for a in range(1, 5) for its in sequences[4 - a :]]
    assert sorted(Replay(Table("k", "d", ("A",), rows)).run(strategy, 99, 0, in_flight=3)) == list(range(len(rows)))


def mean_regret(trials, history=(), **options):
    knowledge = Knowledge(history=lambda: history)
    return statistics.fmean(regret(TABLE, REPLAY.run("auto", trials, seed, knowledge, **options)) for seed in range(4))


def retimed(log, times):
    return dataclasses.replace(log, observations=list(map(Observation, (o.candidate for o in log.observations), times)))


HISTORY = [as_log(made_up(f"gpu {shift}", shift, 120)) for shift in (-1, 1)]


def test_finds_the_optimum_under_noise_with_several_in_flight():
    assert mean_regret(70, in_flight=8, noise=0.03) < 0.01  # blindly: 0.28


def test_history_shortens_the_search():
    assert mean_regret(8, HISTORY) < 0.3 * mean_regret(8)


@pytest.mark.parametrize(
    "distort", [lambda times: random.Random(0).sample(times, len(times)), lambda t: [1 / x for x in t]]
)
def test_misleading_history_is_overruled(distort):
    history = [retimed(log, distort([each.time_ms or 9 for each in log.observations])) for log in HISTORY]
    assert mean_regret(50, history) < 0.05


def test_history_of_a_version_with_other_parameters_and_values_counts():
    def renamed(observation):
        config = observation.candidate.config
        old = {"A": config["A"], "B": config["B"], "C": config["C"] if config["C"] < 8 else 80, "GONE": 1}
        return Observation(Candidate.of(old | {"KIND": config["KIND"].replace("plain", "old")}), observation.time_ms)

    history = [dataclasses.replace(log, observations=list(map(renamed, log.observations))) for log in HISTORY]
    assert mean_regret(8, history) < 0.5 * mean_regret(8)

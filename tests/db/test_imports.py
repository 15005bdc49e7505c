"""Which imported rows count, after corrections, repeats, and imports that read a file in another way."""

import dataclasses
import statistics

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sqlalchemy import delete, func, select

from farm.db import queries
from farm.db.database import Database
from farm.db.imports import choose_winner, store_tables
from farm.db.location import Location
from farm.db.tables import tasks, trials, winners
from farm.records.candidate import Candidate
from farm.records.table import Row, Table


@pytest.fixture
def database(store_url):
    with Database(Location.parse(store_url), writable=True) as database:
        yield database


def table_of(*rows, **fields):
    """Each row is a config, or the value of A, and then a time or a failure."""
    made = [
        Row(Candidate.of(config if isinstance(config, dict) else {"A": config}), *outcome)
        for config, result in rows
        for outcome in [(result, None) if isinstance(result, str) else ("ok", float(result))]
    ]
    return dataclasses.replace(Table("k", "d", tuple(made[0].candidate.config), tuple(made)), **fields)


def tasks_with_winners(database):
    return [(row["device"], row["config"], row["time_ms"]) for row in queries.tasks_with_winners(database)]


def test_a_later_import_corrects_an_earlier_one_until_it_is_forgotten(database):
    first, second = table_of((8, 2), (16, 3)), table_of((8, 20), (16, 3))
    assert store_tables(database, [first, second, second]) == [2, 1, 0]
    assert tasks_with_winners(database) == [("d", {"A": 16}, 3)]

    def forget_the_second(connection):
        connection.execute(delete(winners))
        connection.execute(delete(trials).where(trials.c.run_id == 2))
        choose_winner(connection, connection.scalar(select(tasks.c.id)))

    database.transact(forget_the_second)
    assert tasks_with_winners(database) == [("d", {"A": 8}, 2)]


def test_a_config_that_went_wrong_stays_out_and_the_import_says_why(database):
    store_tables(database, [table_of((8, "wrong_result"), (16, 3)), table_of((8, 1))], (warnings := []).append)
    assert tasks_with_winners(database) == [("d", {"A": 16}, 3)]
    assert "in run 1, so it never wins" in warnings[0]


@pytest.mark.parametrize(
    "earlier",
    [
        table_of(("8", 2), ("16", 1), ("16", "crash")),
        table_of(("8", 2), ("16", 1), ("16", "crash"), device="file"),
        table_of(({"A": 8, "notes": "x"}, 2), ({"A": 16, "notes": "x"}, 1), ({"A": 16, "notes": "y"}, "crash")),
    ],
    ids=["strings", "device", "notes"],
)
def test_rows_that_were_read_in_another_way_are_put_right_and_not_stored_again(database, earlier):
    store_tables(database, [earlier])
    table = table_of((8, 2), (16, 1), (16, "crash"), other_columns=("notes",), file_stem="file")
    assert store_tables(database, [table, table]) == [0, 0]
    assert tasks_with_winners(database) == [("d", {"A": 8}, 2)]
    assert [row["config"] for row in queries.trial_log(database)] == [{"A": 8}, {"A": 16}, {"A": 16}]


def test_a_value_that_was_stored_as_a_string_is_corrected_too(database):
    store_tables(database, [table_of(("8", 2), ("16", 3)), table_of((8, 20))])
    assert tasks_with_winners(database) == [("d", {"A": "16"}, 3)]


_ROW = st.tuples(st.integers(1, 3), st.sampled_from([1, 2, 3, 4, 5, 6, 1, 2, "timeout", "wrong_result"]))


@settings(max_examples=60)
@given(st.lists(st.lists(_ROW, min_size=1, max_size=5), min_size=1, max_size=4), st.data())
def test_each_configs_latest_file_counts_with_its_median(tmp_path_factory, files, data):
    files += data.draw(st.lists(st.sampled_from(files), max_size=2))
    with Database(Location.parse(str(tmp_path_factory.mktemp("store") / "farm.db")), writable=True) as database:
        store_tables(database, [table_of(*rows) for rows in files])
        ((_, _, time_ms),) = tasks_with_winners(database)
        count = database.read(lambda connection: connection.scalar(select(func.count()).select_from(trials)))
    latest = {a: [t for b, t in rows if b == a and isinstance(t, int)] for rows in files for a, _ in rows}
    wrong = {a for rows in files for a, result in rows if result == "wrong_result"}
    medians = [statistics.median_low(times) for a, times in latest.items() if times and a not in wrong]
    assert time_ms == min(medians, default=None)
    assert count == sum(max(rows.count(row) for rows in files) for row in {row for rows in files for row in rows})

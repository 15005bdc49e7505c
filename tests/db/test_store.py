"""One suite for SQLite and Postgres."""

import concurrent.futures
import contextlib
import dataclasses
import shutil
import sqlite3
import subprocess
import sys
import threading
from pathlib import Path

import optuna
import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from sqlalchemy import create_engine, text
from sqlalchemy.pool import NullPool

from farm.db import logs, migrations, queries, sqlite_files, sweeps, tables
from farm.db.claim import Claim
from farm.db.database import Database
from farm.db.location import Location
from farm.db.run_storage import RunStorage
from farm.db.sweeps import SweepStorage
from farm.records.candidate import Candidate
from farm.records.device import Device, DeviceType
from farm.records.errors import FarmError
from farm.records.job import Build
from farm.records.measurement import Measurement, Trial
from farm.records.sweep_result import Finding
from farm.records.task import Task, Winner
from tests.support.cluster import postgres

NASTY = "k'; DROP TABLE farm_trials; -- %s :x"
TASK = Task(NASTY, "v1", "c", {"N": 8}, DeviceType(Device("cpu", "CPU", "x86_64", "", 1, {"l1_bytes": 1}), "gcc"), {})
BUILD = Build("c", {"kernel.c": b"source", "kernel.so": bytes(range(256))}, "cc", (), (), "code")


def trial(x, status="ok", error=None):
    measurement = Measurement(status, (1.0, 2.0, 9.0) if status == "ok" else (), error, {"node": "n"})
    candidate = Candidate.of({"X": x, "FLAG": True, "KIND": "a'b"}, ("vec_ld",))
    return Trial(candidate, "search", measurement, "code", {"registers": 32}, "auto")


def opened(url, writable=True):
    return Database(Location.parse(url), writable)


def begin(database):
    storage = RunStorage(database, NASTY, "auto", 2**62, {})
    return storage, storage.open_task(TASK)


def test_a_later_run_gets_back_what_was_stored(store_url):
    trials = [trial(1), trial(2, "crash", "died \N{SKULL}")]
    with opened(store_url) as database:
        storage, task = begin(database)
        storage.commit(task, trials, Winner(trials[0], BUILD, trials[0]))
    with opened(store_url) as database:
        storage, same_task = begin(database)
        assert same_task == task
        assert storage.trials_after(task, 0)[0] == trials
        assert storage.winning_trial(task) == trials[0]
        row, files = queries.winner_with_files(database, NASTY, task)
        assert (row["time_ms"], row["default_time_ms"], files) == (2.0, 2.0, BUILD.files)
        assert [row["status"] for row in queries.trial_log(database, NASTY, run=1, status="crash")] == ["crash"]


def test_a_repeated_commit_stores_a_trial_once(store_url):
    with opened(store_url) as database:
        storage, task = begin(database)
        for each in [trial(1)] * 2:
            storage.commit(task, [each], Winner(each, BUILD, None))
        assert len(list(queries.trial_log(database))) == 1


def test_a_candidates_output_may_hold_anything(store_url):
    with opened(store_url) as database:
        storage, task = begin(database)
        storage.commit(task, [trial(1, "crash", "a\0b\udc80c")])
        assert next(queries.trial_log(database))["error"] == "a\ufffdb?c"


def test_plain_sql_reaches_into_configs(store_url):
    with opened(store_url) as database:
        storage, task = begin(database)
        storage.commit(task, [trial(7), trial(8)])
        with database.reading() as connection:
            query = "SELECT seed, toolchain FROM farm_log WHERE CAST(config ->> 'X' AS integer) = 8"
            assert connection.execute(text(query)).all() == [(2**62, "gcc")]


def test_the_migrations_build_the_declared_schema(store_url):
    with opened(store_url) as database, database.reading() as connection:
        context = MigrationContext.configure(connection, opts={"version_table": tables.VERSION_TABLE})
        assert compare_metadata(context, tables.metadata) == []
        assert context.get_current_revision() == tables.FORMAT_VERSION


REGRESSION = [
    "INSERT INTO farm_sweeps VALUES (1, 'k', 'n', 'h', '2026-01-01 00:00:00', '2026-01-01 00:00:00',"
    " 1, 'done', 3, '{}', '[]', NULL)",
    "INSERT INTO farm_sweep_results SELECT task_id, 1, id, NULL, 'regression', 0.5, 2, 'side by side', 0, '{}'"
    " FROM farm_trials",
]


@pytest.mark.parametrize("version", range(1, int(tables.FORMAT_VERSION)))
def test_a_store_of_an_older_format_opens_whole(store_url, version):
    engine = create_engine(Location.parse(store_url).url)
    with engine.begin() as connection:
        migrations.upgrade(connection, str(version))
        for statement in (Path(__file__).parent / "format_1.sql").read_text().split(";")[:-1]:
            connection.exec_driver_sql(statement)
        before = connection.execute(text("SELECT * FROM farm_log")).mappings().one()
    engine.dispose()
    with opened(store_url, writable=False) as database, database.reading() as connection:
        assert before.items() <= connection.execute(text("SELECT * FROM farm_log")).mappings().one().items()
    with opened(store_url) as database:
        assert [(row["kernel"], row["config"]) for row in queries.tasks_with_winners(database)] == [("old", {"X": 1})]
        storage, task = begin(database)
        storage.commit(task, [dataclasses.replace(trial(2), policy="p.pt@1")])
        assert [row["policy"] for row in queries.trial_log(database)] == [None, "p.pt@1"]


def test_the_joules_of_an_older_store_are_learned_from(store_url):
    engine = create_engine(Location.parse(store_url).url)
    with engine.begin() as connection:
        migrations.upgrade(connection, "6")
        for statement in (Path(__file__).parent / "format_1.sql").read_text().split(";")[:-1]:
            connection.exec_driver_sql(statement)
        connection.exec_driver_sql("""UPDATE farm_tasks SET spec = '{"measure": {"objective": "energy"}}'""")
        connection.exec_driver_sql("""UPDATE farm_trials SET conditions = '{"joules": [6, 7, 90]}'""")
    engine.dispose()
    with opened(store_url) as database:
        (log,) = logs.logs(database, [], estimates=False)
    assert (log.subject.objective, [each.time_ms for each in log.observations]) == ("energy", [7])


def test_a_regression_of_format_3_is_open(store_url):
    engine = create_engine(Location.parse(store_url).url)
    with engine.begin() as connection:
        migrations.upgrade(connection, "3")
        for statement in (Path(__file__).parent / "format_1.sql").read_text().split(";")[:-1] + REGRESSION:
            connection.exec_driver_sql(statement)
    engine.dispose()
    with opened(store_url) as database:
        (row,) = sweeps.open_regressions(database)
    assert row["unresolved"] == {"found": 1, "previous_time_ms": 0.5, "ratio": 2, "compared": "side by side"}


@pytest.mark.parametrize("state", ["closed", "open", "killed", "older"])
def test_a_read_only_store_is_read_and_nothing_is_left_beside_it(tmp_path, monkeypatch, state):
    (folder := tmp_path / "what? #1").mkdir()
    with contextlib.ExitStack() as stack:
        if state == "older":
            with create_engine(Location.parse(folder / "farm.db").url, poolclass=NullPool).begin() as connection:
                migrations.upgrade(connection, "3")
                for statement in (Path(__file__).parent / "format_1.sql").read_text().split(";")[:-1]:
                    connection.exec_driver_sql(statement)
        else:
            storage, task = begin(database := stack.enter_context(opened(folder / "farm.db")))
            storage.commit(task, [trial(1)])
        if state == "closed":
            database.close()
        if state == "killed":
            folder = shutil.copytree(folder, tmp_path / "copy", ignore=shutil.ignore_patterns("*-shm"))
        before = {path.name: path.read_bytes() for path in folder.iterdir() if not path.name.endswith("-shm")}
        monkeypatch.setattr(sqlite_files, "is_writable", lambda _: False)  # root may write anywhere
        with opened(folder / "farm.db", writable=False) as reader:
            assert len(list(queries.trial_log(reader))) == 1
            assert {path.name for path in folder.iterdir()} == {*before, *["farm.db-shm"] * (state == "open")}
        assert all((folder / name).read_bytes() == content for name, content in before.items())
        with pytest.raises(FarmError, match="read-only"):
            opened(folder / "farm.db")


def test_on_a_network_file_system_there_is_no_write_ahead_log(tmp_path, monkeypatch):
    (home := tmp_path / "my home").mkdir()
    monkeypatch.setattr(sqlite_files, "MOUNTS", mounts := tmp_path / "mounts")
    for kind, mode in (("xfs", "wal"), ("nfs4", "delete"), ("lustre", "delete")):
        mounts.write_text(f"disk / ext4 rw 0 0\nserver:/home {tmp_path}/my\\040home {kind} rw 0 0\n")
        with opened(home / "farm.db") as database, database.reading() as connection:
            assert connection.exec_driver_sql("PRAGMA journal_mode").scalar() == mode


HOLDER = """
import sys
from farm.db.database import Database
from farm.db.location import Location
def hold(connection):
    connection.exec_driver_sql("UPDATE farm_runs SET seed = 1")
    print(flush=True)
    sys.stdin.read()
Database(Location.parse(sys.argv[1]), True).transact(hold)
"""


def test_a_write_that_waits_says_for_whom(store_url):
    said, pipes = [], {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with Database(Location.parse(store_url), True, lambda text: (said.append(text), holder.stdin.close())) as database:
        storage, _ = begin(database)
        with subprocess.Popen([sys.executable, "-c", HOLDER, store_url], **pipes) as holder:
            holder.stdout.readline()
            storage.end("done")
    assert f" {holder.pid} of " in said[0]


CLAIM = """
import sys
from farm.db.claim import Claim
from farm.db.database import Database
from farm.db.location import Location
print([Claim(Database(Location.parse(sys.argv[1]), True), [key * 32]).hold() for key in "ab"])
"""


def test_a_claim_keeps_others_off_its_key_even_after_a_restart(store_url, request):
    with opened(store_url) as database, contextlib.closing(Claim(database, ["a" * 32])) as claim:
        assert claim.hold()
        if database.location.path is None:
            request.getfixturevalue("postgres_server").control("-m immediate restart")
        assert claim.hold()
        assert subprocess.check_output([sys.executable, "-c", CLAIM, store_url], text=True) == "[False, True]\n"


def test_a_regression_is_the_next_sweeps_baseline_only_once_it_was_reported(store_url):
    with opened(store_url) as database:
        storage, task = begin(database)
        storage.commit(task, trials := [trial(1), trial(2)], Winner(trials[0], BUILD, None))
        first, second, third = (SweepStorage(database, (key, key), "s") for key in "abc")
        first.record(task, trials[0], None, Finding("new"))
        second.record(task, trials[1], None, Finding("regression"))
        assert [(night.trial, third.build_of(night)) for night in third.earlier_results(TASK)] == [(trials[0], BUILD)]
        second.note(outcome="done")
        assert [night.trial for night in third.earlier_results(TASK)] == trials[::-1]
        carried_on = SweepStorage(database, ("other kernels", "a"), "s")
        assert (carried_on.id, carried_on.done()) == (first.id, {TASK.key})
        carried_on.forget_stale({NASTY: {"edited"}})
        assert not carried_on.done()


def test_history_is_of_the_nearest_other_tasks_and_has_no_estimates(store_url):
    emulator = DeviceType(dataclasses.replace(TASK.device_type.device, kind="emulator", is_simulated=True), "nvrtc")
    others = [dataclasses.replace(TASK, shape={"N": 2**power}) for power in range(14, 3, -1)]
    with opened(store_url) as database:
        storage, own = begin(database)
        for task in [
            TASK,
            *others,
            dataclasses.replace(TASK, kernel="k"),
            dataclasses.replace(TASK, device_type=emulator),
        ]:
            trials, evidence = [trial(1), trial(2), trial(3), trial(4, "crash")], task.device_type.device.evidence
            storage.commit(storage.open_task(task), [dataclasses.replace(each, evidence=evidence) for each in trials])
        history = storage.history(TASK.subject, own, estimates=False)
    assert [log.subject.shape["N"] for log in history] == [2**power for power in range(4, 12)]
    assert [each.time_ms for each in history[0].observations] == [2.0, 2.0, 2.0, None]


def fill(url, index):
    with opened(url) as database:
        storage, task = begin(database)
        for x in range(100 * index, 100 * index + 25):
            each, build = trial(x), dataclasses.replace(BUILD, files={"kernel.c": b"%d" % x})
            storage.commit(task, [each], Winner(each, build, None))


def test_several_farms_create_and_fill_one_store_beside_a_reader(store_url):
    with concurrent.futures.ProcessPoolExecutor(4) as pool:
        writers = [pool.submit(fill, store_url, index) for index in range(4)]
        while not all(writer.done() for writer in writers):
            with opened(store_url, writable=False) as database:
                for standing in queries.tasks_with_winners(database):
                    row, files = queries.winner_with_files(database, NASTY, standing["id"])
                    assert not files or int(files["kernel.c"]) == row["config"]["X"]
        assert [writer.result() for writer in writers] == [None] * 4
    with opened(store_url, writable=False) as database:
        assert len({row["config"]["X"] for row in queries.trial_log(database)}) == 100


@pytest.mark.parametrize("writable", [False, True])
def test_a_newer_store_is_refused_untouched(store_url, writable):
    with opened(store_url) as database:
        database.transact(lambda connection: connection.execute(text("UPDATE farm_format SET version_num = '999'")))
    path = Location.parse(store_url).path
    if path:
        sqlite3.connect(path).execute("PRAGMA journal_mode = DELETE").connection.close()
    before = path and path.read_bytes()
    with pytest.raises(FarmError, match="format version 999, from a newer release"):
        opened(store_url, writable)
    assert before == (path and path.read_bytes())


def test_shares_a_database_with_optuna(store_url):
    url = Location.parse(store_url).url.render_as_string(hide_password=False)
    optuna.create_study(storage=url, study_name="theirs").optimize(lambda _: 1.0, n_trials=1)
    with opened(store_url) as database:
        storage, task = begin(database)
        storage.commit(task, [trial(1)])
    assert len(optuna.load_study(storage=url, study_name="theirs").trials) == 1


def test_reading_creates_nothing(tmp_path):
    with opened(tmp_path / "absent.db", writable=False) as database:
        assert queries.tasks_with_winners(database) == list(queries.trial_log(database)) == []
    assert list(tmp_path.iterdir()) == []


def test_a_file_that_is_no_store_is_left_alone(tmp_path):
    (path := tmp_path / "notes.txt").write_text("not a database, but precious")
    with pytest.raises(FarmError, match=r"notes\.txt: file is not a database"):
        opened(path)
    assert path.read_text() == "not a database, but precious"


def test_a_commit_waits_for_a_server_that_restarts(postgres_server):
    with opened(postgres_server.new_database()) as database:
        storage, task = begin(database)
        postgres_server.control("-m fast stop")
        (restart := threading.Timer(1, postgres_server.control, ["start"])).start()
        storage.commit(task, [trial(1)])
        restart.join()
        assert len(list(queries.trial_log(database))) == 1


@pytest.mark.parametrize(
    "url",
    [
        "postgresql://farm:hunter2@127.0.0.1:{port}/postgres",
        "postgres://farm:hunter2@127.0.0.1:1/postgres",
        "postgresql://farm:x@hunter2/y@127.0.0.1:{port}/postgres",
        "postgresql://farm@127.0.0.1:{port}/postgres?password=hunter2",
        "postgresql://farm:hunter2@127.0.0.1:port/postgres",
        "postgresql:/farm:hunter2@127.0.0.1/postgres",
        "mysql://farm:hunter2@127.0.0.1/postgres",
        "host=127.0.0.1 password=hunter2",
    ],
)
def test_no_error_shows_the_password(postgres_server, url):
    with pytest.raises(FarmError) as error:
        opened(url.format(port=postgres_server.port))
    assert "hunter2" not in str(error.value)


def test_a_run_neither_prints_nor_stores_the_password(postgres_server, project):
    url = postgres_server.new_database()
    done = project.farm("tune", project.spec(), env={"FARM_DB": url})
    assert project.json("best", "--db", url)[0]["config"] == {"MICROSECONDS": 300}
    with opened(url) as database, database.reading() as connection:
        stored = [connection.execute(table.select()).all() for table in tables.metadata.sorted_tables]
    assert "127.0.0.1" in done.stderr
    assert postgres.PASSWORD not in done.stdout + done.stderr + repr([list(map(tuple, rows)) for rows in stored])

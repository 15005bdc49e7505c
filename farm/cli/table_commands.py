"""The commands that read recorded results and other tuners' files. Each one's docstring is its help."""

import statistics
import sys
from argparse import Namespace
from pathlib import Path

from farm.cli import output
from farm.records.errors import FarmError, NoResultError
from farm.records.log import Log, Subject
from farm.records.table import Table
from farm.text.formatting import plain, table, time_text
from farm.text.options import check_count, check_name, check_strategy, parse_shape
from farm.tuning.progress import Progress

_BUDGETS = (10, 25, 50, 100, 200, 500, 1000)


def _read(options: Namespace, path: Path) -> list[Table]:
    from farm.formats.tables.reading import read_tables

    names = check_name("--kernel", options.kernel), check_name("--device", options.device)
    parameters = None if options.parameters is None else [name.strip() for name in options.parameters.split(",")]
    return read_tables(path, *names, parse_shape(options.shape), Progress(shown=True).warn, parameters)


def import_(options: Namespace) -> int:
    """Read recorded results into the store."""
    from farm.db.database import Database
    from farm.db.imports import store_tables
    from farm.db.location import Location

    location = Location.parse(options.db)
    tables = [(path, read) for path in options.files for read in _read(options, path)]
    with Database(location, writable=True) as database:
        counts = store_tables(database, [read for _, read in tables], Progress(shown=True).warn)
    summary = [
        {"file": str(path), "kernel": read.kernel, "device": read.device, "rows": len(read.rows), "new": new}
        for (path, read), new in zip(tables, counts, strict=True)
    ]
    if options.json:
        output.print_json(summary)
    else:
        print(table(list(summary[0]), [list(map(str, entry.values())) for entry in summary]))
    return 0


def _history(db: str | None, subject: Subject) -> list[Log]:
    if db is None:
        return []
    from farm.db import logs
    from farm.db.database import Database
    from farm.db.location import Location

    with Database(location := Location.parse(db), writable=False) as database:
        history = logs.history(database, subject)
    devices = ", ".join(dict.fromkeys(log.subject.device for log in history))
    nothing = f"note: the store {location} has no trials of {subject.kernel!r} to learn from; check --kernel"
    print(plain(f"history: {subject.kernel} on {devices}" if history else nothing), file=sys.stderr)
    return history


def replay(options: Namespace) -> int:
    """Run a strategy against a recorded table."""
    from farm.search.policy.loading import caveat, load_policy
    from farm.search.replay import Replay, regret
    from farm.search.strategies import Knowledge

    strategy = check_strategy(options.strategy, options.policy is not None)
    for option, count in (("--trials", options.trials), ("--seeds", options.seeds), ("--in-flight", options.in_flight)):
        check_count(option, count)
    if not 0 <= options.noise <= 1:
        raise FarmError(f"--noise {options.noise} is not a share from 0 to 1; 3% is 0.03")
    recorded, *others = _read(options, options.table)
    if others:
        raise FarmError(f"{options.table} holds {len(others) + 1} kernels, shapes or devices; `replay` takes one")
    subject = Subject(recorded.kernel, recorded.shape, recorded.device)
    policy = load_policy(options.policy)
    knowledge = Knowledge(subject, _history(options.db, subject).copy, policy)
    search, runs, progress = Replay(recorded), [], Progress(shown=True)
    if warning := caveat(policy, subject.kernel, search.joint):
        progress.warn(warning)
    for seed in range(options.seeds):
        runs.append(search.run(strategy, options.trials, seed, knowledge, options.in_flight, options.noise))
        if progress.status_is_due():
            progress.status(f"{seed + 1} of {options.seeds} seeds done")
    progress.close()
    if options.json:
        listed = [{"seed": seed, "rows": rows} for seed, rows in enumerate(runs)]
        output.print_json({"optimum_ms": recorded.optimum_ms, "runs": listed})
    elif recorded.optimum_ms:
        title = f"{strategy} on {recorded.kernel}, {recorded.device}: {len(recorded.rows):,} rows"
        print(plain(f"{title}, optimum {time_text(recorded.optimum_ms)} (recorded)"))
        lines = []
        for budget in [*(budget for budget in _BUDGETS if budget < len(runs[0])), len(runs[0])]:
            regrets = [regret(recorded, rows[:budget]) for rows in runs]
            figures = (f"{figure:.3f}" for figure in (statistics.fmean(regrets), max(regrets)))
            lines.append([str(budget), *figures, f"{regrets.count(0)} of {len(runs)}"])
        print(table(("trials", "mean regret", "worst", "found the optimum"), lines))
    if recorded.optimum_ms is None:
        raise NoResultError(f"no row of {options.table} is ok")
    return 0


def convert(options: Namespace) -> int:
    """Turn a T1 file into a spec, and name what it could not carry over."""
    from farm.formats.t1.conversion import convert

    notes = convert(options.file, options.to, options.source, options.force)
    if options.json:
        output.print_json({"spec": str(options.to), "notes": notes})
    else:
        print(plain("\n".join([f"wrote {options.to}", *(f"  {note}" for note in notes)])))
    return 0

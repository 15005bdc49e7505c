"""The commands that read recorded results and other tuners' files: `import`, `replay` and `convert`."""

import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from farm.cli import output
from farm.cli.parameters import Db, Force, Json, Policy, Strategy
from farm.records.errors import FarmError, NoResultError
from farm.records.log import Log, Subject
from farm.records.spelling import DeviceFromEnvironment, option
from farm.records.starting_points import ConfigTable
from farm.records.table import Table
from farm.targets.selection import device_name
from farm.text.formatting import counted, note, plain, print_table, time_text
from farm.text.options import check_count, check_name, chosen_device, parse_shape
from farm.tuning.options import DEFAULT_TRIALS, check_strategy
from farm.tuning.progress import Progress

_BUDGETS = (10, 25, 50, 100, 200, 500, 1000)

TableKernel = Annotated[str | None, Option(metavar="NAME", help="Default: what the file says, or its folder's name.")]
TableDevice = Annotated[str | None, Option(metavar="NAME", help="Default: what the file says, or the file's name.")]
TableShape = Annotated[str | None, Option(metavar="M=64,N=64", help="The shape that was measured, if it is known.")]
Columns = Annotated[str | None, Option(metavar="A,B", help="The columns of a CSV table that are parameters.")]


def _names(text: str | None) -> list[str] | None:
    return None if text is None else [name.strip() for name in text.split(",")]


def _read(
    path: Path,
    kernel: str | None,
    device: str | None,
    shape: str | None,
    parameters: str | None,
    variables: Sequence[str] = (),
) -> list[Table] | ConfigTable:
    from farm.formats.tables.reading import read_file

    if isinstance(device := device_name(chosen_device(device)), DeviceFromEnvironment):
        note(f"note: {option('device', device)} names the device of {path}")
    names = check_name("--kernel", kernel), check_name("--device", device)
    return read_file(path, *names, parse_shape(shape), Progress(shown=True).warn, _names(parameters), variables)


def _summary(tables: Sequence[tuple[Path, Table | ConfigTable]], counts: Sequence[int]) -> list[dict[str, Any]]:
    """An entry for each table, but one for all the shapes of a file with --shape-columns."""
    entries: dict[object, dict[str, Any]] = {}
    for (path, read), new in zip(tables, counts, strict=True):
        rows, whole = (len(read.rows), read.part_of) if isinstance(read, Table) else (len(read.configs), None)
        entry: dict[str, Any] = {"file": str(path), "kernel": read.kernel, "device": read.device, "rows": 0, "new": 0}
        entry = entries.setdefault(whole or object(), entry)
        entry |= {"rows": entry["rows"] + rows, "new": entry["new"] + new}
        entry |= {"shapes": entry.get("shapes", 0) + 1} if whole else {}
    return list(entries.values())


def import_(
    files: Annotated[
        list[Path],
        Argument(metavar="FILE...", help="CSV tables, Kernel Tuner caches, T4 files or vLLM's tables of configs."),
    ],
    kernel: TableKernel = None,
    device: TableDevice = None,
    shape: TableShape = None,
    parameters: Columns = None,
    shape_columns: Annotated[
        str | None, Option(metavar="M,K,N", help="The columns that give each row's shape, in a table of many shapes.")
    ] = None,
    db: Db = None,
    as_json: Json = False,
) -> None:
    """Read recorded results into the store."""
    from farm.db.database import Database
    from farm.db.imports import store_tables
    from farm.db.location import Location

    location, variables = Location.parse(db), _names(shape_columns) or []
    if stray := [name for name in variables if not name.isidentifier()]:
        raise FarmError(f"--shape-columns: {stray[0]!r} cannot name a shape's variable; write it like M,K,N")
    tables: list[tuple[Path, Table | ConfigTable]] = []
    for path in files:
        read = _read(path, kernel, device, shape, parameters, variables)
        tables += [(path, read)] if isinstance(read, ConfigTable) else [(path, each) for each in read]
    with Database(location, writable=True) as database:
        summary = _summary(tables, store_tables(database, [read for _, read in tables], Progress(shown=True).warn))
    if kernels := dict.fromkeys(read.kernel for _, read in tables if isinstance(read, ConfigTable)):
        note(f"note: configs without times are starting points: a search of {' or '.join(kernels)} tries them first")
    if as_json:
        output.print_json(summary)
    else:
        heads = list(dict.fromkeys(key for entry in summary for key in entry))
        print_table(heads, [[str(entry.get(key, "")) for key in heads] for entry in summary])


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
    note(f"history: {subject.kernel} on {devices}" if history else nothing)
    return history


def replay(
    table: Annotated[Path, Argument(metavar="TABLE", help="A file of recorded results.")],
    strategy: Strategy = "auto",
    trials: Annotated[int, Option(metavar="N", help="Trials in each search.")] = DEFAULT_TRIALS,
    seeds: Annotated[int, Option(metavar="K", help="Searches to run, with seeds from 0.")] = 10,
    policy: Policy = None,
    in_flight: Annotated[int, Option(metavar="N", help="Trials under way at once.")] = 1,
    noise: Annotated[float, Option(metavar="0.03", help="Relative noise added to the recorded times.")] = 0,
    kernel: TableKernel = None,
    device: TableDevice = None,
    shape: TableShape = None,
    parameters: Columns = None,
    db: Db = None,
    as_json: Json = False,
) -> None:
    """Run a strategy against a recorded table."""
    from farm.formats.tables.reading import with_times
    from farm.search.policy.loading import caveat, load_policy
    from farm.search.replay import Replay, regret
    from farm.search.strategies import Knowledge

    strategy = check_strategy(strategy, policy is not None)
    for flag, count in (("--trials", trials), ("--seeds", seeds), ("--in-flight", in_flight)):
        check_count(flag, count)
    if not 0 <= noise <= 1:
        raise FarmError(f"--noise {noise} is not a share from 0 to 1; 3% is 0.03")
    recorded, *others = with_times(table, _read(table, kernel, device, shape, parameters))
    if others:
        raise FarmError(f"{table} holds {len(others) + 1} kernels, shapes or devices; `replay` takes one")
    subject = Subject(recorded.kernel, recorded.shape, recorded.device)
    loaded = load_policy(policy)
    knowledge = Knowledge(subject, _history(db, subject).copy, loaded)
    search, runs, progress = Replay(recorded), [], Progress(shown=True)
    if warning := caveat(loaded, subject.kernel, search.joint):
        progress.warn(warning)
    for seed in range(seeds):
        runs.append(search.run(strategy, trials, seed, knowledge, in_flight, noise))
        if progress.status_is_due():
            progress.status(f"{seed + 1} of {seeds} seeds done")
    progress.close()
    if as_json:
        listed = [{"seed": seed, "rows": rows} for seed, rows in enumerate(runs)]
        output.print_json({"optimum_ms": recorded.optimum_ms, "runs": listed})
    elif recorded.optimum_ms:
        title = f"{strategy} on {recorded.kernel}, {recorded.device}: {counted(len(recorded.rows), 'row')}"
        print(plain(f"{title}, optimum {time_text(recorded.optimum_ms)} (recorded)"))
        lines = []
        for budget in [*(budget for budget in _BUDGETS if budget < len(runs[0])), len(runs[0])]:
            regrets = [regret(recorded, rows[:budget]) for rows in runs]
            figures = (f"{figure:.3f}" for figure in (statistics.fmean(regrets), max(regrets)))
            lines.append([str(budget), *figures, f"{regrets.count(0)} of {len(runs)}"])
        print_table(("trials", "mean regret", "worst", "found the optimum"), lines)
    if recorded.optimum_ms is None:
        raise NoResultError(f"no row of {table} has the status ok, so there is no optimum to find")


def convert(
    file: Annotated[Path, Argument(metavar="T1.json", help="The tuning problem, in the T1 format.")],
    to: Annotated[Path, Option(metavar="SPEC", help="The spec to write.")],
    source: Annotated[Path | None, Option(metavar="FILE", help="The kernel, if not where the T1 file says.")] = None,
    force: Force = False,
    db: Db = None,
    as_json: Json = False,
) -> None:
    """Turn a T1 file into a spec, and name what it could not carry over."""
    from farm.formats.t1.conversion import convert

    notes = convert(file, to, source, force)
    output.print_answer(
        as_json, {"spec": str(to), "notes": notes}, "\n".join([f"wrote {to}", *(f"  {note}" for note in notes)])
    )

"""The commands that change what a store says. Each function's docstring is its help."""

import sys
from argparse import Namespace
from typing import TYPE_CHECKING, Any

from farm.cli import output
from farm.records.candidate import assignments
from farm.records.errors import FarmError, NoResultError
from farm.text.formatting import note, plain
from farm.text.options import parse_shape

if TYPE_CHECKING:
    from farm.db.database import Database
    from farm.db.forgetting import Selection


def _selection(database: "Database", options: Namespace) -> tuple["Selection", str]:
    """With its name."""
    from farm.db import forgetting, queries
    from farm.results import versions

    if options.run is not None:
        run = forgetting.run_row(database, options.run) if 0 <= options.run < 2**31 else None
        if run is None or options.kernel not in (None, run["kernel"]):
            its = f" of {options.kernel}" if options.kernel else ""
            raise NoResultError(
                f"the store {database.location} has no run {options.run}{its}; `farm trials` shows the runs"
            )
        kind = "an import" if run["strategy"] == "import" else "a search"
        return forgetting.Selection(
            options.run
        ), f"run {options.run}, {kind} of {queries.utc(run['started_at']):%F %R} UTC"
    if not (rows := queries.tasks_with_winners(database, options.kernel)):
        raise NoResultError(f"the store {database.location} has no kernel {options.kernel!r}")
    if options.kernel_version is None:
        raise FarmError(f"say what to forget of {options.kernel}: a --run, or a --version of {versions.listing(rows)}")
    chosen = versions.tasks_of(rows, options.kernel_version)
    return forgetting.Selection(
        None, [row["id"] for row in chosen]
    ), f"version {versions.listing(chosen)} of {options.kernel}"


def _is_confirmed() -> bool:
    if not sys.stdin.isatty():
        return False
    print("Remove these for good? [y/N] ", end="", file=sys.stderr, flush=True)
    return sys.stdin.readline().strip().lower() in ("y", "yes")


def forget(options: Namespace) -> int:
    """Remove a run, an import or a kernel's version from the store."""
    from farm.db import forgetting, queries
    from farm.db.database import Database
    from farm.db.location import Location

    if (options.run is None and options.kernel is None) or (options.run is not None and options.kernel_version):
        raise FarmError("say what to forget: --run ID, or KERNEL --version VERSION")
    with Database(location := Location.parse(options.db), writable=False) as database:
        selection, name = _selection(database, options)
        tasks = {row["id"]: row for row in queries.tasks_with_winners(database)}
        losses = forgetting.losses(database, selection)
    lost: list[dict[str, Any]] = [
        {key: tasks[task_id][key] for key in ("kernel", "shape", "device")} | {"trials": count, "winner": has_won}
        for task_id, (count, has_won) in losses.items()
    ]
    note(f"forgetting {name} removes" + (":" if lost else " no trial"))
    for each in lost:
        count = f"{each['trials']:,} trial{'s' * (each['trials'] != 1)}" + ", and the winner" * each["winner"]
        note(f"  {each['kernel']} {assignments(each['shape'])} on {each['device']}: {count}")
    if not (options.yes or _is_confirmed()):
        raise FarmError("nothing was removed; give --yes to remove that")
    with Database(location, writable=True, warn=note) as database:
        forgetting.forget(database, selection)
        for row in queries.tasks_with_winners(database):
            if losses.get(row["id"], (0, False))[1] and row["time_ms"] is None:
                note(f"note: {row['kernel']} {assignments(row['shape'])} has no earlier winner; `farm tune` picks one")
    if options.json:
        output.print_json(lost)
    else:
        print(plain(f"forgot {name}"))
    return 0


def accept(options: Namespace) -> int:
    """Take a kernel's slower time as its new one, and close its regressions."""
    from farm.db import sweeps
    from farm.db.database import Database
    from farm.db.location import Location
    from farm.sweep.summary import change_text, open_regression
    from farm.targets.selection import matches

    shape = parse_shape(options.shape) or {}
    with Database(location := Location.parse(options.db), writable=False) as database:
        every = sweeps.open_regressions(database)
    rows = [
        row
        for row in every
        if row["kernel"] == options.kernel
        and shape.items() <= row["shape"].items()
        and matches(options.device, row["device_kind"], row["device"])
    ]
    if not rows:
        others = "; ".join(output.title_of(open_regression(row)) for row in every[:8])
        raise NoResultError(f"{options.kernel} has no such open regression" + f"; there are {others}" * bool(others))
    with Database(location, writable=True, warn=note) as database:
        sweeps.accept(database, rows)
    accepted = list(map(open_regression, rows))
    if options.json:
        output.print_json(accepted)
    else:
        print(plain("\n".join(f"accepted: {output.title_of(each)}: {change_text(each)}" for each in accepted)))
    return 0

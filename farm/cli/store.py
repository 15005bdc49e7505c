"""The commands that query or change the store: `status`, `best`, `trials`, `forget` and `accept`."""

import contextlib
import sys
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from farm.cli import output
from farm.cli.parameters import AnyKernel, Db, Device, Json, KernelName, Shape, Version
from farm.records.candidate import assignments
from farm.records.errors import FarmError, NoResultError
from farm.text.formatting import counted, note
from farm.text.options import parse_shape

if TYPE_CHECKING:
    from farm.db.database import Database
    from farm.db.forgetting import Selection

RunId = Annotated[int | None, Option(metavar="ID", help="A search or an import, as `farm trials` numbers it.")]


def _open(db: str | None, writable: bool = False) -> "Database":
    from farm.db.database import Database
    from farm.db.location import Location

    return Database(Location.parse(db), writable, note)


def status(
    last: Annotated[int, Option(metavar="N", min=0, max=1000, help="How many runs that have ended to show.")] = 3,
    db: Db = None,
    as_json: Json = False,
) -> None:
    """Show the runs' progress, how busy their devices are, and recent failures."""
    from farm.cli.status_output import status_text
    from farm.results.status import status as status_of

    with _open(db) as database:
        found = status_of(database, last)
    if not found["runs"]:
        note(f"note: the store {database.location} has no run{'s' if last else ' that is running'}")
    if as_json:
        output.print_json(found)
    elif found["runs"]:
        print(status_text(found))


def best(
    kernel: AnyKernel = None,
    shape: Shape = None,
    device: Device = None,
    version: Version = None,
    nearest: Annotated[bool, Option("--nearest", help="Answer with the tuned shape nearest to --shape.")] = False,
    predict: Annotated[bool, Option("--predict", help="Predict a config for an untuned shape or device.")] = False,
    db: Db = None,
    as_json: Json = False,
) -> None:
    """Show the stored winners."""
    from farm.results import answers

    wanted = parse_shape(shape)
    try:
        question = answers.Question(kernel, wanted, device, version, nearest)
        if predict:
            from farm.tuning import predicting

            results = predicting.best(db, question, note)
        else:
            results = answers.best(db, question, note)
    except NoResultError:
        output.print_results([], as_json)
        raise
    if wanted and any(not wanted.items() <= result.shape.items() for result in results):
        note(f"note: {assignments(wanted)} was not tuned; the config was checked and timed only at the shape shown")
    output.print_results(results, as_json)


def trials(
    kernel: AnyKernel = None,
    shape: Shape = None,
    device: Device = None,
    version: Version = None,
    run: RunId = None,
    status: Annotated[str | None, Option(metavar="S", help="Only trials with this status, such as ok.")] = None,
    top: Annotated[int | None, Option(metavar="N", help="The N fastest candidates of each shape and device.")] = None,
    csv: Annotated[bool, Option("--csv", help="Print CSV, with a column for each parameter.")] = False,
    t4: Annotated[bool, Option("--t4", help="Print JSON in the T4 results format.")] = False,
    db: Db = None,
    as_json: Json = False,
) -> None:
    """List the stored trials."""
    from farm.cli import trial_output
    from farm.formats.tables.t4 import COLUMNS, print_t4
    from farm.results.trials import StoredTrials, TrialFilter

    if csv and (as_json or t4):
        raise FarmError("choose one of --csv, --json and --t4")
    wanted = TrialFilter(kernel, parse_shape(shape), device, version, run, status, top)
    with _open(db) as database:
        stored = StoredTrials(database, wanted, note)
        columns, rows = stored.table() if csv else ([], stored.rows(COLUMNS if t4 else ()))
        with contextlib.closing(rows):
            if csv:
                trial_output.print_csv(columns, rows)
            else:
                (print_t4 if t4 else trial_output.print_json if as_json else trial_output.print_blocks)(rows)


def _selection(
    database: "Database", kernel: str | None, run: int | None, version: str | None
) -> tuple["Selection", str]:
    """What `forget` is to remove, and a phrase that names it."""
    from farm.db import forgetting, queries
    from farm.results import versions

    if run is not None:
        row = forgetting.run_row(database, run) if 0 <= run < 2**31 else None
        if row is None or kernel not in (None, row["kernel"]):
            its = f" of {kernel}" if kernel else ""
            raise NoResultError(f"the store {database.location} has no run {run}{its}; `farm trials` shows the runs")
        kind = "an import" if row["strategy"] == "import" else "a search"
        return forgetting.Selection(run), f"run {run}, {kind} of {queries.utc(row['started_at']):%F %R} UTC"
    if not (rows := queries.tasks_with_winners(database, kernel)):
        raise NoResultError(f"the store {database.location} has no kernel {kernel!r}")
    if version is None:
        raise FarmError(f"say what to forget of {kernel}: a --run, or a --version of {versions.listing(rows)}")
    chosen = versions.tasks_of(rows, version)
    return forgetting.Selection(None, [row["id"] for row in chosen]), f"version {versions.listing(chosen)} of {kernel}"


def _is_confirmed() -> bool:
    if not sys.stdin.isatty():
        return False
    print("Remove these for good? [y/N] ", end="", file=sys.stderr, flush=True)
    return sys.stdin.readline().strip().lower() in ("y", "yes")


def forget(
    kernel: AnyKernel = None,
    run: RunId = None,
    version: Version = None,
    yes: Annotated[bool, Option("--yes", "-y", "--force", help="Do not ask for confirmation.")] = False,
    db: Db = None,
    as_json: Json = False,
) -> None:
    """Remove a run, an import or a kernel's version from the store."""
    from farm.db import forgetting, queries, starting_points

    if (run is None and kernel is None) or (run is not None and version):
        raise FarmError("say what to forget: --run ID, or KERNEL --version VERSION")
    with _open(db) as database:
        selection, name = _selection(database, kernel, run, version)
        tasks = {row["id"]: row for row in queries.tasks_with_winners(database)}
        losses = forgetting.losses(database, selection)
        has_points = run is not None and starting_points.has_run(database, run)
    lost: list[dict[str, Any]] = [
        {key: tasks[task_id][key] for key in ("kernel", "shape", "device")} | {"trials": count, "winner": has_won}
        for task_id, (count, has_won) in losses.items()
    ]
    note(f"forgetting {name} removes" + (":" if lost else " its starting points" if has_points else " no trial"))
    for each in lost:
        count = counted(each["trials"], "trial") + ", and the winner" * each["winner"]
        note(f"  {each['kernel']} {assignments(each['shape'])} on {each['device']}: {count}")
    if not (yes or _is_confirmed()):
        raise FarmError("nothing was removed; give --yes to remove that")
    with _open(db, writable=True) as database:
        forgetting.forget(database, selection)
        for row in queries.tasks_with_winners(database):
            if losses.get(row["id"], (0, False))[1] and row["time_ms"] is None:
                note(f"note: {row['kernel']} {assignments(row['shape'])} has no earlier winner; `farm tune` picks one")
    output.print_answer(as_json, lost, f"forgot {name}")


def accept(
    kernel: KernelName, shape: Shape = None, device: Device = None, db: Db = None, as_json: Json = False
) -> None:
    """Accept a kernel's slower time as the new baseline, and close its regressions."""
    from farm.db import sweeps
    from farm.sweep.summary import change_text, open_regression
    from farm.targets.selection import matches

    wanted = parse_shape(shape) or {}
    with _open(db) as database:
        every = sweeps.open_regressions(database)
    rows = [
        row
        for row in every
        if row["kernel"] == kernel
        and wanted.items() <= row["shape"].items()
        and matches(device, row["device_kind"], row["device"])
    ]
    if not rows:
        others = "; ".join(output.title_of(open_regression(row)) for row in every[:8])
        raise NoResultError(f"{kernel} has no such open regression" + f"; there are {others}" * bool(others))
    with _open(db, writable=True) as database:
        sweeps.accept(database, rows)
    accepted = list(map(open_regression, rows))
    lines = [f"accepted: {output.title_of(each)}: {change_text(each)}" for each in accepted]
    output.print_answer(as_json, accepted, "\n".join(lines))

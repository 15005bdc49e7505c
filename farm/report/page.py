"""Renders the report. Every value goes through the template's escaping, and the page forbids itself the network."""

from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import jinja2
from markupsafe import Markup
from plotly.offline import get_plotlyjs

from farm.db.database import Database
from farm.db.location import Location
from farm.files import overwriting
from farm.records.atomic import replace_files
from farm.records.candidate import assignments
from farm.records.errors import FarmError
from farm.report.contents import gather
from farm.sweep.summary import what_changed
from farm.text.configs import config_text
from farm.text.formatting import plain, time_text

MAX_BYTES = 9_500_000
_ROWS = 4000  # of each table, if that fits


def _render(contents: dict[str, Any], rows: int) -> bytes:
    folder = Path(__file__).parent
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(folder),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: plain(value[:4000]) if type(value) is str else value,
    )
    environment.filters |= {"time": time_text, "assignments": assignments, "what_changed": what_changed}
    environment.globals["config_text"] = config_text
    tasks = contents["tasks"][:rows]
    failures = [(task, failure) for task in contents["tasks"] for failure in task["failures"]]
    failures.sort(key=lambda pair: -pair[1].count)
    assets = {name: Markup((folder / f"report.{name}").read_text()) for name in ("css", "js")}
    page = environment.get_template("report.html.jinja").render(
        contents,
        **assets,
        rows=rows,
        shown=sorted(tasks, key=lambda task: (task["kernel"], list(task["shape"].values()), task["device"])),
        charts={task["id"]: task["charts"] for task in tasks if task["charts"]},
        failures=failures,
        plotly=Markup(get_plotlyjs()),
        now=f"{datetime.now(UTC):%Y-%m-%d %H:%M}",
    )
    return overwriting.sealed(f"{page}\n<!-- {overwriting.SEAL} -->\n".encode(errors="replace"))


def _is_report(content: bytes) -> bool:
    return content.startswith(b"<!doctype html>") and b"\n<title>kernelfarm report, " in content[:1000]


def write_report(db: str | None, path: Path, force: bool) -> int:
    """Returns its size."""
    location = Location.parse(db)
    if path.is_dir() or not path.absolute().parent.is_dir():
        raise FarmError(f"--to {path} must be a file in a folder that exists")
    overwriting.require_file(path, "a report", _is_report, force, location)
    with Database(location, writable=False) as database:
        contents, rows = gather(database), _ROWS
    while len(page := _render(contents, rows)) > MAX_BYTES and rows > 1:
        rows //= 2
    try:
        replace_files({path: page})
    except OSError as error:
        raise FarmError(f"cannot write {path}: {error.strerror}; check --to") from None
    return len(page)

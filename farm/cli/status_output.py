"""What `farm status` prints for people."""

from collections.abc import Iterator, Mapping, Sequence
from datetime import datetime
from typing import Any

from farm.cli.output import title_of
from farm.text.configs import config_text
from farm.text.formatting import duration_text, gist, plain, table, time_text

Entry = Mapping[str, Any]

_MOST_DEVICES = 16  # of one name in one run. Of more, the least busy are listed
_MOST_EVENTS, _MESSAGE_CHARS = 10, 160


def _label(entry: Entry) -> str:
    return f"{'run' if entry['command'] == 'tune' else 'sweep'} {entry['id']}"


def _percent(share: float | None) -> str:
    return "-" if share is None else f"{share:.0%}"


def _ago(stamp: str, now: str) -> str:
    return f"{duration_text(max((datetime.fromisoformat(now) - datetime.fromisoformat(stamp)).total_seconds(), 0))} ago"


def _runs(runs: Sequence[Entry], now: str) -> str:
    def cells(run: Entry) -> list[str]:
        tasks = "-" if run["tasks_done"] is None else f"{run['tasks_done']:,}"
        tasks += f" of {run['tasks']:,}" if run["tasks"] else ""
        done = _percent(run["progress"]) + (f", {duration_text(run['left_s'])} left" if run["left_s"] else "")
        counts = [f"{run[key]:,}" for key in ("trials", "failed")]
        times = [_ago(run[key], now) for key in ("started_at", "seen_at")]
        return [_label(run), run["name"], run["state"], done, tasks, *counts, run["host"], *times]

    header = ("", "name", "state", "progress", "tasks done", "trials", "failed", "host", "started", "last seen")
    errors = [f"{_label(run)}: {gist(run['error'])}" for run in runs if run["error"]]
    return "\n".join([table(header, list(map(cells, runs))), *map(plain, errors)])


def _tasks(runs: Sequence[Entry]) -> Iterator[list[str]]:
    for run in runs:
        for task in run["open_tasks"]:
            best = time_text(task["best_ms"]) + " (estimated)" * (task["evidence"] == "estimated")
            counts = [f"{task[key]:,}" for key in ("trials", "failed")]
            yield [_label(run), title_of(task), _percent(task["progress"]), *counts, best]
        if more := run["tasks_open"] - len(run["open_tasks"]):
            yield [_label(run), f"and {more:,} more", "", "", "", ""]


def _devices(devices: Sequence[Entry]) -> Iterator[list[str]]:
    groups: dict[tuple[str, str], list[Entry]] = {}
    for device in devices:
        groups.setdefault((_label(device), device["name"]), []).append(device)
    for (label, name), its in groups.items():
        least_busy = sorted(its, key=lambda each: (not each["held"], each["busy"] or 0))[:_MOST_DEVICES]
        for each in sorted(least_busy, key=lambda each: (each["node"], each["index"])):
            shares = [_percent(each[key]) for key in ("busy", "recently_busy")]
            held = duration_text(each["held_s"]) + ", given back" * (not each["held"])
            yield [label, name, f"{each['node']} #{each['index']}", *shares, held]
        if its[1:] and (held_s := sum(each["held_s"] for each in its)):
            busy = sum((each["busy"] or 0) * each["held_s"] for each in its) / held_s
            recent = [each["recently_busy"] for each in its if each["recently_busy"] is not None]
            whole = f"all {len(its):,}" + "; the least busy are above" * (len(its) > _MOST_DEVICES)
            shares = [_percent(busy), _percent(sum(recent) / len(recent) if recent else None)]
            yield [label, name, whole, *shares, duration_text(held_s)]


def _failure(each: Entry, now: str) -> list[str]:
    where = title_of(each) + (f" ({each['node']})" if each["node"] else "")
    cause = f"{each['status']}: {gist(each['error'] or '')[:_MESSAGE_CHARS]}"
    return [_label(each), _ago(each["at"], now), where, config_text(each["config"], each["transforms"]), cause]


def status_text(status: Mapping[str, Any]) -> str:
    """Devices are those of the running commands or, if there are none, of the last one."""
    runs, now = status["runs"], status["now"]
    shown = [_label(run) for run in runs if run["state"] == "running"] or [_label(runs[0])]
    devices = [each for each in status["devices"] if _label(each) in shown]
    failures = [_failure(each, now) for each in status["failures"][:_MOST_EVENTS]]
    warnings = [
        [_label(each), _ago(each["at"], now), each["message"].partition("\n")[0][: 2 * _MESSAGE_CHARS]]
        for each in status["warnings"][:_MOST_EVENTS]
    ]
    parts = (
        ("tasks under way", ("", "task", "progress", "trials", "failed", "best"), list(_tasks(runs))),
        ("devices", ("", "device", "node", "busy", "last minute", "held for"), list(_devices(devices))),
        ("recent failures", ("", "when", "task", "config", "cause"), failures),
        ("recent warnings", ("", "when", "message"), warnings),
    )
    return "\n\n".join([_runs(runs, now), *(f"{title}\n{table(head, rows)}" for title, head, rows in parts if rows)])

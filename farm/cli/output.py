"""What the commands print on stdout."""

import contextlib
import csv
import json
import os
import sys
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from farm.records.candidate import assignments
from farm.results.result import Result, weak_checks
from farm.sweep.summary import change_text
from farm.text.formatting import counted, gist, plain, print_table, time_text

TRIAL_COLUMNS = "id run kernel shape device config transforms purpose status time_ms evidence error".split()


def print_json(value: Any) -> None:
    print(json.dumps(value, indent=2))


def print_answer(as_json: bool, value: Any, text: str) -> None:
    print(json.dumps(value, indent=2) if as_json else plain(text))


@contextlib.contextmanager
def stdout_to_stderr() -> Iterator[None]:
    """What a kernel prints must not get among the results."""
    import ctypes

    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        sys.stdout.flush()
        ctypes.CDLL(None).fflush(None)
        os.dup2(saved, 1)
        os.close(saved)


def title_of(result: Result) -> str:
    return " ".join(filter(None, (result.kernel, assignments(result.shape), "on", result.device)))


def _describe(result: Result) -> str:
    spread = f" ± {100 * result.spread_ms / result.time_ms:.1f}%" if result.spread_ms is not None else ""
    rates = [f"{rate:.4g} {unit}" for rate, unit in ((result.gflops, "GFLOP/s"), (result.gbytes_per_s, "GB/s")) if rate]
    label = result.evidence + ("" if result.confirmed or result.evidence == "imported" else ", not yet confirmed")
    rows = {
        "config": assignments(result.config) or "(no parameters)",
        "transforms": " ".join(result.transforms),
        "time": f"{', '.join([time_text(result.time_ms) + spread, *rates])} ({label})",
        "energy": result.energy_j
        and f"{result.energy_j:.4g} J for a call"
        + (f", against the default's {result.default_energy_j:.4g}" if result.default_energy_j else ""),
        "speed-up": (
            f"{result.speedup:.2f}x over the default's {time_text(result.default_time_ms)}"
            if result.speedup
            else "unknown: the default has no time"
        ),
        "checked on": result.checked_on
        and (weak_checks(result) or counted(len(result.checked_on), "data set"))
        + f"; set aside: {', '.join(result.set_aside)}" * bool(result.set_aside),
    }
    return "\n".join([title_of(result), *(f"  {key:<10} {text}" for key, text in rows.items() if text)])


def print_results(results: Sequence[Result], as_json: bool) -> None:
    if as_json:
        print_json(results)
    elif results:
        print(plain("\n\n".join(map(_describe, results))))


def print_sweep(summary: Mapping[str, Any], as_json: bool) -> None:
    """What needs a look comes last, where a log ends. It goes to stderr where stdout is JSON."""
    results, lines = summary["results"], []
    print_results(results, as_json)
    for verdict in ("gain", "regression"):
        lines += [f"{verdict}: {title_of(each)}: {change_text(each)}" for each in results if each.verdict == verdict]
    for each in summary["open_regressions"]:
        if each.found_by_sweep != summary["sweep"]:
            lines.append(f"still slower since sweep {each.found_by_sweep}: {title_of(each)}: {change_text(each)}")
    lines += [f"problem: {problem['message']}" for problem in summary["problems"]]
    if policy := summary["policy"]:
        verb = "replaces" if policy["replaced"] else "does not replace"
        lines.append(f"policy: the retrained policy {verb} {policy['path']}: {policy['reason']}")
    counts = Counter(each.verdict for each in results) + Counter(problems=len(summary["problems"]))
    tally = ", ".join(f"{word}: {count}" for word, count in counts.items())
    lines.append(f"sweep {summary['sweep']} {summary['outcome']} after {summary['spent_s']:.0f} s; {tally}")
    print(plain("\n" + "\n".join(lines)), file=sys.stderr if as_json else sys.stdout)


def print_training(record: Mapping[str, Any]) -> None:
    lines = [
        [role, task["kernel"], assignments(task["shape"]), task["device"], task["evidence"], f"{task['trials']:,}"]
        for role, key in (("trained on", "trained_on"), ("held out", "held_out"))
        for task in record[key]
    ]
    print_table(("", "kernel", "shape", "device", "evidence", "trials"), lines)
    print(plain(f"\nwrote {record['policy']} after {counted(record['steps'], 'step')}"))
    if record["score"] is None:
        print("score: none, since nothing was held out")
    else:
        scores = f"{record['score']:.3f}; untrained: {record['untrained_score']:.3f}"
        print(f"score on the held-out {record['held_out_by']}: {scores}")
        print("(the score is the speed of a candidate that the policy proposes, as a share of the fastest one's)")


def print_trials_json(rows: Iterable[Mapping[str, Any]]) -> None:
    """Row by row, since a store may hold millions."""
    opening = "[\n"
    for row in rows:
        sys.stdout.write(opening + json.dumps(row))
        opening = ",\n"
    print("[]" if opening == "[\n" else "\n]")


def _cell(value: Any) -> Any:
    if isinstance(value, dict | list):
        return json.dumps(value)
    # A spreadsheet would run such text as a formula.
    if isinstance(value, str) and (value.lstrip().startswith(("=", "+", "-", "@")) or value.startswith(("\t", "\r"))):
        return f"'{value}"
    return value


def print_trials_csv(rows: Iterable[Mapping[str, Any]]) -> None:
    writer = csv.writer(sys.stdout, lineterminator="\n")
    writer.writerow(TRIAL_COLUMNS)
    writer.writerows([_cell(row[column]) for column in TRIAL_COLUMNS] for row in rows)


def print_trials_table(rows: Iterable[Mapping[str, Any]]) -> None:
    """In blocks, each under the kernel, shape and device that its trials share."""
    block: list[list[str]] = []
    title = ""

    def flush() -> None:
        if block:
            print(plain(title))
            print_table(("id", "run", "purpose", "status", "time", "config", ""), block)
            print()
            block.clear()

    for row in rows:
        its_title = f"{row['kernel']} {assignments(row['shape'])} on {row['device']} ({row['evidence']})"
        if its_title != title or len(block) == 1000:
            flush()
            title = its_title
        cells = [str(row[key]) for key in ("id", "run", "purpose", "status")]
        candidate = " ".join([assignments(row["config"]), *row["transforms"]])
        block.append([*cells, time_text(row["time_ms"]), candidate, gist(row["error"] or "")])
    flush()

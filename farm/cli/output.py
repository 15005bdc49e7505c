"""What the commands print on stdout."""

import contextlib
import json
import os
import sys
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from farm.records.candidate import assignments
from farm.results.result import Result, weak_checks
from farm.sweep.summary import change_text
from farm.text.configs import config_text
from farm.text.formatting import counted, first_few, plain, print_table, table, time_text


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


def title_of(task: Mapping[str, Any]) -> str:
    return " ".join(filter(None, (task["kernel"], assignments(task["shape"]), "on", task["device"])))


def _lines(result: Result, rows: Mapping[str, Any]) -> str:
    first = {"config": config_text(result.config) or "(no parameters)", "transforms": " ".join(result.transforms)}
    return "\n".join([title_of(result), *(f"  {key:<10} {text}" for key, text in {**first, **rows}.items() if text)])


def _describe_prediction(result: Result) -> str:
    basis = result.predicted_from
    known = f"{counted(basis['trials'], 'trial')} of {counted(basis['tasks'], 'task')}"
    origin = f"{known if basis['trials'] else 'configs without times'} on {first_few(basis['devices'])}"
    origin += "" if basis["evidence"] == "measured" else f" ({basis['evidence']})"
    return _lines(result, {"time": "unknown: it was neither run nor checked here (predicted)", "from": origin})


def _describe(result: Result) -> str:
    if result.evidence == "predicted":
        return _describe_prediction(result)
    spread = f" ± {100 * result.spread_ms / result.time_ms:.1f}%" if result.spread_ms is not None else ""
    rates = [f"{rate:.4g} {unit}" for rate, unit in ((result.gflops, "GFLOP/s"), (result.gbytes_per_s, "GB/s")) if rate]
    label = result.evidence + ("" if result.confirmed or result.evidence == "imported" else ", not yet confirmed")
    rows = {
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
    return _lines(result, rows)


def print_results(results: Sequence[Result], as_json: bool) -> None:
    if as_json:
        print_json(results)
    elif results:
        print(plain("\n\n".join(map(_describe, results))))


def print_sweep(summary: Mapping[str, Any], as_json: bool) -> None:
    """What needs a look comes last, where a log ends. It goes to stderr where stdout is JSON."""
    results, lines = summary["results"], []
    print_results(results, as_json)
    lines += _spending(summary)
    for verdict in ("gain", "regression"):
        lines += [f"{verdict}: {title_of(each)}: {change_text(each)}" for each in results if each.verdict == verdict]
    for each in summary["open_regressions"]:
        if each.found_by_sweep != summary["sweep"]:
            lines.append(f"still slower since sweep {each.found_by_sweep}: {title_of(each)}: {change_text(each)}")
    lines += [f"problem: {problem['message']}" for problem in summary["problems"]]
    lines += [f"predictor: {_predictor_text(each)}" for each in summary["predictors"]]
    if policy := summary["policy"]:
        verb = "replaces" if policy["replaced"] else "does not replace"
        lines.append(f"policy: the retrained policy {verb} {policy['path']}: {policy['reason']}")
    counts = Counter(each.verdict for each in results) + Counter(problems=len(summary["problems"]))
    tally = ", ".join(f"{word}: {count}" for word, count in counts.items())
    lines.append(f"sweep {summary['sweep']} {summary['outcome']} after {summary['spent_s']:.0f} s; {tally}")
    print(plain("\n" + "\n".join(lines)), file=sys.stderr if as_json else sys.stdout)


def _spending(summary: Mapping[str, Any]) -> list[str]:
    def gain(kernel: Mapping[str, Any]) -> str:
        if kernel["gain"] is None:
            return "unknown"
        text = f"{kernel['gain']:.2f}x" + " in energy" * (kernel["objective"] == "energy")
        text += f" over the {' or '.join(kernel['gain_over'])}" + " (estimated)" * (kernel["evidence"] == "estimated")
        return f"{text}; {kernel['best_gain']:.2f}x at best" if kernel["best_gain"] > kernel["gain"] + 0.005 else text

    if not (hours := summary["device_hours"]):
        return []
    rows = [
        [each["kernel"], _hours(each["device_hours"]), f"{each['trials']:,}", f"{each['tasks']:,}", gain(each)]
        for each in summary["kernels"]
    ]
    total = f"{_hours(hours)} device hours, {summary['busy_hours'] / hours:.0%} of them busy"
    return [table(("kernel", "device hours", "trials", "tasks", "gain"), rows), total, ""]


def _hours(hours: float) -> str:
    return f"{hours:,.1f}" if hours >= 10 else f"{hours:.2f}" if hours >= 0.1 else f"{hours:.4f}"


def _predictor_text(training: Mapping[str, Any]) -> str:
    tasks = f"{counted(training['held_out'], 'task')} held out by {training['held_out_by']}"
    losses = f"loses {training['loss']:.1%} on {tasks}; the nearest task's winner loses {training['nearest_loss']:.1%}"
    return f"{training['kernel']} {losses}" + (" (estimated)" if training["evidence"] == "estimated" else "")


def print_training(record: Mapping[str, Any]) -> None:
    for each in record["predictors"]:
        print(plain(f"predictor: {_predictor_text(each)}"))
    if "policy" not in record:
        return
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

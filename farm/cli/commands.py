"""One function for each command. Its docstring is the command's help."""

import contextlib
import dataclasses
import json
import os
import sys
import time
from argparse import Namespace
from collections.abc import Iterator

from farm.cli import output
from farm.records.candidate import assignments
from farm.records.errors import FarmError, NoResultError
from farm.records.extras import import_extra
from farm.text.formatting import note, plain, size_text, time_text
from farm.text.options import Request, parse_assignments, parse_duration, parse_shape, parse_transforms


def tune(options: Namespace) -> int:
    """Search a spec's space and store every trial."""
    from farm.tuning import session

    names = ("spec", "shape", "trials", "time", "strategy", "seed", "device", "address", "db", "policy")
    outcome = session.tune(Request.of(*(getattr(options, name) for name in names)), show_progress=True)
    if outcome.interrupted:
        note("interrupted; every finished trial is stored" + "; the best so far:" * bool(outcome.results))
    if outcome.results or outcome.error is None or isinstance(outcome.error, NoResultError):
        output.print_results(outcome.results, options.json)
    if outcome.interrupted:
        raise KeyboardInterrupt
    if outcome.error:
        raise outcome.error
    return 0


def sweep(options: Namespace) -> int:
    """Tune many specs on all devices under one time budget, and report regressions."""
    began = time.monotonic()
    from farm.sweep import session

    summary = session.sweep(options.file, options.address, options.db, options.summary, options.force, began)
    output.print_sweep(summary, options.json)
    if summary["outcome"] == "interrupted":
        note("interrupted; every finished trial is stored, and the same command carries on")
    return int(summary["exit_status"])


def report(options: Namespace) -> int:
    """Write what the store knows as one HTML file."""
    from farm.report.page import write_report

    size = write_report(options.db, options.to, options.force)
    if options.json:
        output.print_json({"file": str(options.to), "bytes": size})
    else:
        print(plain(f"{options.to}: {size_text(size)}"))
    return 0


def best(options: Namespace) -> int:
    """Show the stored winners."""
    from farm.results import answers

    shape = parse_shape(options.shape)
    try:
        question = answers.Question(options.kernel, shape, options.device, options.kernel_version, options.nearest)
        results = answers.best(options.db, question, note)
    except NoResultError:
        output.print_results([], options.json)
        raise
    if shape and any(not shape.items() <= result.shape.items() for result in results):
        note(f"note: {assignments(shape)} was not tuned; the config was checked and timed only at the shape shown")
    output.print_results(results, options.json)
    return 0


def trials(options: Namespace) -> int:
    """List the stored trials."""
    from farm.db import queries
    from farm.db.database import Database
    from farm.db.location import Location
    from farm.formats.tables.t4 import COLUMNS, print_t4

    if options.csv and (options.json or options.t4):
        raise FarmError("choose one of --csv, --json and --t4")
    if options.run is not None and not 0 <= options.run < 2**31:
        raise FarmError(f"--run {options.run} is not a run's id")
    with Database(Location.parse(options.db), writable=False) as database:
        known = queries.kernels(database)
        if not known or options.kernel not in (None, *known):
            note(f"note: the store {database.location} has no trials" + f" of {options.kernel!r}" * bool(known))
        show = output.print_trials_csv if options.csv else output.print_trials_table
        show, more = (print_t4, COLUMNS) if options.t4 else (output.print_trials_json if options.json else show, ())
        with contextlib.closing(queries.trial_log(database, options.kernel, options.run, options.status, more)) as rows:
            show(rows)
    return 0


def export(options: Namespace) -> int:
    """Write a winner's source and binary to a folder, or several winners' with a dispatcher."""
    from farm.export.exporting import export
    from farm.results.answers import Question

    question = Question(options.kernel, parse_shape(options.shape), options.device, options.kernel_version)
    manifest = export(options.db, question, options.to, options.force, note)
    if not manifest["files"]:
        note("note: this result is imported, so the store has its config and time, but no source or binary")
    if options.json:
        output.print_json(manifest)
    else:
        names = dict.fromkeys("".join(name.partition("/")[:2]) for name in ["kernel.json", *manifest["files"]])
        print(plain(f"{options.to}: {', '.join(names)}"))
    return 0


def evidence(options: Namespace) -> int:
    """Write what was and was not shown of a winner, as JSON and Markdown."""
    from farm.evidence.gathering import Effort, write_evidence
    from farm.results.answers import Question

    effort = Effort(
        options.passes,
        parse_duration(options.duration, "--duration"),
        options.blocks,
        options.threads,
        options.iterations,
    )
    question = Question(options.kernel, parse_shape(options.shape), options.device, options.kernel_version)
    record = write_evidence(options.db, question, effort, options.to, options.force, note)
    for text in record["notes"]:
        note(f"note: {text}")
    if options.json:
        output.print_json(record)
    else:
        gates = ", ".join(f"{name} {'yes' if holds else 'no'}" for name, holds in record["gates"].items())
        print(plain(f"{options.to}: evidence.json, evidence.md\n{gates}"))
    return 0


@contextlib.contextmanager
def _stdout_to_stderr() -> Iterator[None]:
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


def run(options: Namespace) -> int:
    """Build one config, call it once, and check it as a winner would be."""
    from farm.tuning.single_config import run_once

    config = parse_assignments(options.config, "--config") if options.config else {}
    sequence = parse_transforms([options.transforms or ""])
    with _stdout_to_stderr():
        trial = run_once(
            options.spec, config, sequence, parse_shape(options.shape), options.device, options.debug, note
        )
    if read := trial["conditions"].get("harmless_read"):
        note(f"warning: {read}; the outputs do not depend on it")
    if options.json:
        output.print_json(trial)
    subject = " ".join(filter(None, (trial["kernel"], assignments(trial["shape"]), assignments(trial["config"]))))
    if trial["status"] != "ok":
        raise NoResultError(f"{subject}: {trial['status']}: {trial['error']}")
    if not options.json:
        verdict = "agrees with the reference" if trial["compared"] else "output not compared: no reference"
        verdict += f" on {len(trial['checked_on'])} data sets" if trial["compared"] and trial["checked_on"][1:] else ""
        verdict += " in the sampled blocks" * bool(trial["conditions"].get("sampled"))
        timed = "estimated at" if trial["evidence"] == "estimated" else "one cold call took"
        print(plain(f"{subject} on {trial['device']}: ok, {verdict}; {timed} {time_text(trial['time_ms'])}"))
    return 0


def show(options: Namespace) -> int:
    """Print a config's schedule, IR or source."""
    from farm.cli.show import show

    config = parse_assignments(options.config, "--config") if options.config else {}
    shown = show(options.spec, config, parse_shape(options.shape), options.device, options.ir, note)
    if options.json:
        output.print_json(shown)
        return 0
    values = (f"{name} = {json.dumps(listed)}" for name, listed in shown["params"].items())
    texts = {**shown, "space": "".join(f"{line}\n" for line in (*values, *shown["constraints"]))}
    asked = [part for part in ("space", "schedule", "ir", "source") if getattr(options, part) not in (None, False)]
    if missing := [part for part in asked if texts[part] is None]:
        raise FarmError(f"--{missing[0]}: {options.spec} has a hand-written source, with neither a schedule nor IR")
    print("\n".join(texts[part] for part in asked or ("schedule", "source") if texts[part]), end="")
    return 0


def compile_(options: Namespace) -> int:
    """Turn an ONNX model into a library that runs without the farm."""
    import_extra("onnx", "onnx", "reading a model")
    from farm.models.compiling import compile_model
    from farm.models.options import order_of
    from farm.models.summary import summary

    order = order_of(options)
    if order.level < 3 and (options.time or options.trials or options.address):
        note(f"note: -O{order.level} does not tune, so --time, --trials and --address do nothing")
    with _stdout_to_stderr():
        manifest, profile = compile_model(order, note)
    if options.json:
        output.print_json({**manifest, "timings": profile})
    else:
        print(summary(order.folder, manifest, profile))
    return 0


def train(options: Namespace) -> int:
    """Train a policy on the stored trials."""
    from farm.tuning.progress import Progress
    from farm.tuning.training import Course, train

    if not 0 <= options.hold_out <= 0.9:
        raise FarmError(f"--hold-out {options.hold_out} is not a share from 0 to 0.9")
    time_s = None if options.time is None else parse_duration(options.time)
    course = Course(
        options.kernels, options.to, time_s, options.hold_out, options.estimates, options.seed, options.force
    )
    record = train(course, options.db, Progress(shown=True))
    (output.print_json if options.json else output.print_training)(record)
    return 0


def doctor(options: Namespace) -> int:
    """Check the compilers, the devices, the extras and the store."""
    from farm.cli.doctor import examine

    findings = examine(options.db, options.address)
    if options.json:
        output.print_json([dataclasses.asdict(finding) for finding in findings])
    else:
        for finding in findings:
            verdict = "ok" if finding.ok else "FAILED" if finding.needed else "missing"
            print(f"{verdict:<8}{finding.subject:<16}" + plain(finding.detail).replace("\n", "\n" + " " * 24))
    return 0 if all(finding.ok for finding in findings if finding.needed) else 2

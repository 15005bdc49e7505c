"""The commands that search and learn: `tune`, `sweep` and `train`."""

import contextlib
import math
import re
from pathlib import Path
from time import monotonic
from typing import Annotated

from typer import Argument, Option

from farm.cli import output
from farm.cli.parameters import Address, Db, Device, Devices, Force, Json, Policy, RuntimeEnv, Shape, Strategy, Wait
from farm.records.errors import FarmError, NoResultError
from farm.text.formatting import note
from farm.text.options import parse_duration, parse_shape


def tune(
    spec: Annotated[
        Path, Argument(metavar="SPEC", help="The kernel's TOML spec, or a Python script with Triton kernels.")
    ],
    arguments: Annotated[list[str] | None, Argument(metavar="[-- ARGS]", help="The script's own arguments.")] = None,
    shape: Shape = None,
    trials: Annotated[int | None, Option(metavar="N", help="New candidates for each shape and device model.")] = None,
    time: Annotated[str | None, Option(metavar="90s", help="Search time for each shape and device model.")] = None,
    strategy: Strategy = "auto",
    seed: Annotated[int | None, Option(metavar="S", help="The strategy's seed. Default: a random one.")] = None,
    device: Device = None,
    devices: Devices = None,
    address: Address = None,
    wait: Wait = None,
    runtime_env: RuntimeEnv = False,
    policy: Policy = None,
    transforms: Annotated[bool, Option("--transforms", help="For a script: search PTX transforms too.")] = False,
    db: Db = None,
    as_json: Json = False,
) -> int:
    """Search for a kernel's fastest config.

    Every trial is stored. Without --trials or --time, a search has 200 trials; a grid search tries all configs.
    """
    from farm.report.summary import summary
    from farm.spec.loading import load_kernel
    from farm.tuning import session
    from farm.tuning.options import ResourceOptions, SearchOptions

    search = SearchOptions.of(trials, time, strategy, seed, policy)
    resources = ResourceOptions.of(devices, wait, runtime_env)
    options = session.TuneOptions(
        parse_shape(shape), device, address, db, show_progress=True, summary=summary, resources=resources
    )
    if spec.suffix.lower() == ".py":
        from farm.triton.script import require_triton

        if shape:
            raise FarmError("--shape: a script's own calls give the shapes")
        require_triton("tuning a script")
        from farm.triton.tuning import ScriptOptions, tune_script

        with output.stdout_to_stderr() if as_json else contextlib.nullcontext():
            own = ScriptOptions(trials, time, strategy, seed, policy and policy.absolute(), transforms, options)
            outcome, status = tune_script(spec, arguments or [], own)
        if not (outcome.results or outcome.error or outcome.interrupted or status):
            outcome.error = NoResultError(f"{spec} tuned nothing: it called no kernel that has @triton.autotune")
    elif arguments:
        raise FarmError(f"unrecognized argument: {re.split('=|://', arguments[0])[0]}; only a script takes any")
    elif transforms:
        raise FarmError("--transforms is for a script; a spec has the key `transforms`")
    else:
        outcome, status = session.tune(load_kernel(spec), search, options), 0
    if outcome.interrupted:
        note("interrupted; every finished trial is stored" + "; the best so far:" * bool(outcome.results))
    if outcome.results or outcome.error is None or isinstance(outcome.error, NoResultError):
        output.print_results(outcome.results, as_json)
    if outcome.interrupted:
        raise KeyboardInterrupt
    if outcome.error:
        raise outcome.error
    return status


def sweep(
    file: Annotated[Path, Argument(metavar="SWEEP.toml", help="The sweep's config.")],
    summary: Annotated[Path | None, Option(metavar="PATH", help="The JSON summary's file, or its folder.")] = None,
    devices: Devices = None,
    address: Address = None,
    wait: Wait = None,
    runtime_env: RuntimeEnv = False,
    force: Force = False,
    db: Db = None,
    as_json: Json = False,
) -> int:
    """Tune many specs on all devices under one time budget, and report regressions."""
    began = monotonic()
    from farm.sweep import session
    from farm.tuning.options import ResourceOptions

    resources = ResourceOptions.of(devices, wait, runtime_env)
    result = session.sweep(file, address, db, summary, force, began, resources=resources)
    output.print_sweep(result, as_json)
    if result["outcome"] == "interrupted":
        note("interrupted; every finished trial is stored, and the same command resumes the sweep")
    return int(result["exit_status"])


def train(
    kernels: Annotated[list[str] | None, Argument(metavar="[KERNEL...]", help="Default: all kernels.")] = None,
    to: Annotated[Path | None, Option(metavar="FILE", help="Also train a policy, and write it there.")] = None,
    time: Annotated[str | None, Option(metavar="5m", help="The longest time to train for.")] = None,
    hold_out: Annotated[float, Option(metavar="SHARE", help="Of devices and shapes, kept to score the policy.")] = 0.2,
    estimates: Annotated[bool, Option("--estimates", help="Also learn from the emulator's estimates.")] = False,
    seed: Annotated[int, Option(metavar="S", help="The random seed.")] = 0,
    force: Force = False,
    db: Db = None,
    as_json: Json = False,
) -> None:
    """Train what predicts configs, and a policy, on the stored trials."""
    from farm.tuning.progress import Progress
    from farm.tuning.training import Course, train, train_stored_predictors

    if not 0 <= hold_out <= 0.9:
        raise FarmError(f"--hold-out {hold_out} is not a share from 0 to 0.9")
    time_s = None if time is None else parse_duration(time)
    progress, deadline = Progress(shown=True), monotonic() + (time_s or math.inf)
    # A fifth of the time is left for the predictors.
    course = to and Course(kernels or [], to, time_s and 0.8 * time_s, hold_out, estimates, seed, force)
    record = train(course, db, progress) if course else {}
    record["predictors"] = train_stored_predictors(db, kernels or [], estimates, deadline, progress, to is None)
    (output.print_json if as_json else output.print_training)(record)

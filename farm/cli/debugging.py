"""The commands that look at configs or at this machine: `run`, `compare`, `show` and `doctor`."""

import dataclasses
import json
from typing import Annotated

from typer import Option

from farm.cli import output
from farm.cli.parameters import Address, Config, Db, Device, Json, RuntimeEnv, Shape, Spec
from farm.records.candidate import assignments
from farm.records.errors import FarmError, NoResultError
from farm.text.configs import config_text, parse_config
from farm.text.formatting import note, plain, time_text
from farm.text.options import parse_shape


def run(
    spec: Spec,
    config: Config = None,
    transforms: Annotated[str | None, Option(metavar="vec_ld,vec_st", help="PTX transforms to apply.")] = None,
    shape: Shape = None,
    device: Device = None,
    debug: Annotated[bool, Option("--debug", help="Build with -g, and call in this process with no deadline.")] = False,
    db: Db = None,
    as_json: Json = False,
) -> None:
    """Build one config, call it once, and check it as a winner would be."""
    from farm.tuning.single_config import run_once

    given = parse_config(config, transforms or "")
    with output.stdout_to_stderr():
        trial = run_once(spec, given, parse_shape(shape), device, debug, note)
    if as_json:
        output.print_json(trial)
    candidate = config_text(trial["config"], trial["transforms"])
    subject = " ".join(filter(None, (trial["kernel"], assignments(trial["shape"]), candidate)))
    if trial["status"] != "ok":
        raise NoResultError(f"{subject}: {trial['status']}: {trial['error']}")
    if not as_json:
        verdict = "agrees with the reference" if trial["compared"] else "output not compared: no reference"
        verdict += f" on {len(trial['checked_on'])} data sets" if trial["compared"] and trial["checked_on"][1:] else ""
        verdict += " in the sampled blocks" * bool(trial["conditions"].get("sampled"))
        timed = "estimated at" if trial["evidence"] == "estimated" else "one cold call took"
        print(plain(f"{subject} on {trial['device']}: ok, {verdict}; {timed} {time_text(trial['time_ms'])}"))


def compare(
    spec: Spec,
    config: Annotated[
        list[str] | None, Option(metavar="TILE=8", help="A config as `farm trials` prints it, or default. Repeat it.")
    ] = None,
    shape: Shape = None,
    device: Device = None,
    db: Db = None,
    as_json: Json = False,
) -> None:
    """Time configs side by side, and say whether their differences are real."""
    from farm.cli.comparison_output import print_comparison
    from farm.tuning.side_by_side import compare

    if config is None or len(config) < 2:
        raise FarmError("give --config at least twice; `--config default` stands for the default")
    with output.stdout_to_stderr():
        found = compare(spec, [parse_config(each) for each in config], parse_shape(shape), device, note)
    (output.print_json if as_json else print_comparison)(found)
    failures = [
        f"{config_text(each['config'], each['transforms']) or 'the default'}: {each['status']}: {each['error']}"
        for each in found["configs"]
        if each["status"] != "ok"
    ]
    if failures:
        raise NoResultError("\n".join(failures))


def show(
    spec: Spec,
    config: Config = None,
    shape: Shape = None,
    device: Device = None,
    space: Annotated[bool, Option("--space", help="Print the parameters, their values and the constraints.")] = False,
    schedule: Annotated[bool, Option("--schedule", help="Print the schedule's steps.")] = False,
    ir: Annotated[str | None, Option(metavar="[PASS]", help="Print the loop IR after this pass, or after all.")] = None,
    source: Annotated[bool, Option("--source", help="Print the source.")] = False,
    db: Db = None,
    as_json: Json = False,
) -> None:
    """Print a config's schedule and source, or the parts asked for."""
    from farm.cli.show import show

    shown = show(spec, parse_config(config), parse_shape(shape), device, ir, note)
    if as_json:
        output.print_json(shown)
        return
    values = (f"{name} = {json.dumps(listed)}" for name, listed in shown["params"].items())
    texts = {**shown, "space": "".join(f"{line}\n" for line in (*values, *shown["constraints"]))}
    parts = {"space": space, "schedule": schedule, "ir": ir is not None, "source": source}
    asked = [part for part, is_asked in parts.items() if is_asked]
    if missing := [part for part in asked if texts[part] is None]:
        raise FarmError(f"--{missing[0]}: {spec} has a hand-written source, with neither a schedule nor IR")
    print("\n".join(texts[part] for part in asked or ("schedule", "source") if texts[part]), end="")


def doctor(address: Address = None, runtime_env: RuntimeEnv = False, db: Db = None, as_json: Json = False) -> int:
    """Check the compilers, the devices, the extras and the store."""
    from farm.cli.doctor import examine

    findings = examine(db, address, runtime_env)
    if as_json:
        output.print_json([dataclasses.asdict(finding) for finding in findings])
    else:
        for finding in findings:
            verdict = "ok" if finding.ok else "FAILED" if finding.needed else "missing"
            print(f"{verdict:<8}{finding.subject:<16}" + plain(finding.detail).replace("\n", "\n" + " " * 24))
    return 0 if all(finding.ok for finding in findings if finding.needed) else 2

"""The command that checks kernels without tuning them: `check`."""

import contextlib
import json
import subprocess
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from farm.cli import output
from farm.cli.parameters import Db, Json, Shape
from farm.records.errors import FarmError, NoResultError
from farm.text.formatting import note
from farm.text.options import CHECKED_CONFIGS, chosen_device, parse_shape

if TYPE_CHECKING:
    from farm.results.verdicts import CheckReport


def check(
    spec: Annotated[Path, Argument(metavar="SPEC", help="A Python script with Triton kernels, or a TOML spec.")],
    arguments: Annotated[list[str] | None, Argument(metavar="[-- ARGS]", help="The script's own arguments.")] = None,
    device: Annotated[
        list[str] | None,
        Option(metavar="NAME", help="Such as emulator:sm_90. Repeat it. Default: $FARM_DEVICE, or an emulator."),
    ] = None,
    shape: Shape = None,
    configs: Annotated[int, Option(metavar="N", help="How many to sample from a larger space.")] = CHECKED_CONFIGS,
    db: Db = None,
    as_json: Json = False,
) -> int:
    """Look for faults in every launch and config of a kernel, without a GPU.

    The exit status is 1 if there is one, or if the script fails. Nothing is stored.
    """
    from farm.results.verdicts import CheckReport

    if configs < 1:
        raise FarmError(f"--configs {configs} must be at least 1")
    if not spec.is_file():
        raise FarmError(f"{spec} is not a file" if spec.exists() else f"{spec} does not exist")
    report = CheckReport()
    with output.stdout_to_stderr() if as_json else contextlib.nullcontext():
        if spec.suffix.lower() == ".py":
            if shape:
                raise FarmError("--shape: a script's own calls give the shapes")
            report = _check_script(spec, arguments or [], device or [], configs)
        elif arguments:
            raise FarmError("only a script takes arguments")
        else:
            from farm.tuning.spec_check import check_spec, devices_for

            named = chosen_device(None)
            for each in devices_for(spec, device or ([named] if named else [])):
                report.add(check_spec(spec, parse_shape(shape), each, configs, note))
    if as_json:
        output.print_json(report.as_json())
    elif report.verdicts or report.exit_status:
        print(report)
    if not (report.verdicts or report.exit_status):
        raise NoResultError(f"{spec} launched no Triton kernel, so nothing was checked")
    return report.exit_status


def _check_script(path: Path, arguments: list[str], devices: list[str], configs: int) -> "CheckReport":
    from farm.results.verdicts import CheckReport
    from farm.targets.selection import arch_to_check
    from farm.triton.script import require_triton

    first, *others = dict.fromkeys([arch_to_check(each) for each in devices] or [arch_to_check(chosen_device(None))])
    if not others:
        require_triton("checking a script")
        from farm.triton.checking import check_script

        return check_script(path, arguments, first, configs)
    report = CheckReport()
    for arch in (first, *others):  # a process for each, since libraries remember which GPU they found
        options = ["--json", f"--device=emulator:{arch}", f"--configs={configs}"]
        command = [sys.executable, "-P", "-m", "farm", "check", *options, "--", str(path), *arguments]
        done = subprocess.run(command, stdout=subprocess.PIPE, text=True)
        if not done.stdout:
            raise FarmError(f"the check on emulator:{arch} ended early, with the exit status {done.returncode}")
        report.add(CheckReport.from_json(json.loads(done.stdout)))
    return report

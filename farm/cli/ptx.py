"""The commands that work on a PTX file: `ptx features`, `ptx predict` and `ptx apply`."""

import sys
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from farm.cli import output
from farm.cli.parameters import Db, Json, Policy, Shape
from farm.files.reading import read_utf8
from farm.records.errors import FarmError
from farm.records.log import Subject
from farm.targets.selection import device_name
from farm.text.formatting import note, print_table
from farm.text.options import chosen_device, parse_shape, parse_transforms
from ptxopt.actions import ACTIONS, STOP
from ptxopt.features import features as count_features
from ptxopt.parser import MAX_BYTES, parse
from ptxopt.syntax import Module, PtxError

PtxFile = Annotated[Path, Argument(metavar="FILE", help="A PTX module, or - for standard input.")]
Entry = Annotated[str | None, Option(metavar="NAME", help="The kernel, if the module has several.")]


def _read(path: Path) -> tuple[bytes, Module]:
    text = sys.stdin.buffer.read(MAX_BYTES + 1) if str(path) == "-" else read_utf8(path, MAX_BYTES)
    try:
        module = parse(text)
    except PtxError as error:
        raise FarmError(f"{path}: {error}") from None
    if not module.kernels:
        raise FarmError(f"{path} has no kernel (.entry); is it cut short?")
    return text, module


def _entry(path: Path, module: Module, wanted: str | None) -> str:
    """`wanted` may be the name in the source of a C++ kernel, which the mangled one holds with its length."""
    names = list(module.kernels)
    mangled = [name for name in names if wanted is None or f"{len(wanted)}{wanted}" in name]
    if wanted in names or len(mangled) == 1:
        return wanted if wanted in names and wanted else mangled[0]
    problem = f"has no kernel {wanted!r}, or several" if wanted else "has several kernels"
    raise FarmError(f"{path} {problem}; choose with --entry from {', '.join(names[:50])}")


def features(file: PtxFile, entry: Entry = None, db: Db = None, as_json: Json = False) -> None:
    """Count a kernel's 25 features."""
    _, module = _read(file)
    counts = count_features(module.kernels[_entry(file, module, entry)])
    if as_json:
        output.print_json(counts)
    else:
        print_table(("feature", "value"), [(name, str(value)) for name, value in counts.items()])


def predict(
    file: PtxFile,
    policy: Policy,
    entry: Entry = None,
    kernel: Annotated[str | None, Option(metavar="NAME", help="Its name in the store. Default: the entry's.")] = None,
    device: Annotated[str | None, Option(metavar="NAME", help="The device's whole name in the store.")] = None,
    shape: Shape = None,
    db: Db = None,
    as_json: Json = False,
) -> None:
    """Show the transforms that a policy would apply to a kernel."""
    from farm.search.policy.loading import load_policy

    _, module = _read(file)
    entry = _entry(file, module, entry)
    subject = Subject(kernel or entry, parse_shape(shape) or {}, device_name(chosen_device(device)) or "")
    loaded = load_policy(policy)
    assert loaded is not None
    from farm.search.policy.agent import predict

    steps: list[dict[str, Any]] = []
    for action, probabilities in predict(loaded, subject, count_features(module.kernels[entry])):
        ranked = sorted(ACTIONS, key=lambda name: -probabilities.get(name, -1))
        steps.append({"action": action, "top": {name: probabilities.get(name, 0.0) for name in ranked[:5]}})
    transforms = [str(step["action"]) for step in steps if step["action"] != STOP]
    if as_json:
        output.print_json({"transforms": transforms, "steps": steps})
    else:
        rows = [(step["action"], "  ".join(f"{name} {p:.3f}" for name, p in step["top"].items())) for step in steps]
        print_table(("action", "likeliest"), rows)
        print(f"\ntransforms: {' '.join(transforms) or 'none'}")


def apply(
    file: PtxFile,
    names: Annotated[list[str] | None, Argument(metavar="TRANSFORM...", help="Applied in this order.")] = None,
    aligned: Annotated[int, Option(metavar="BYTES", help="Assume this alignment of every pointer argument.")] = 1,
    no_alias: Annotated[bool, Option("--no-alias", help="Assume that pointer arguments do not overlap.")] = False,
    block: Annotated[
        int | None, Option(metavar="THREADS", help="The block size that a register budget must fit.")
    ] = None,
    db: Db = None,
    as_json: Json = False,
) -> None:
    """Transform every kernel of a module, and print the new PTX."""
    from ptxopt import transforms
    from ptxopt.analysis.assumptions import Assumptions
    from ptxopt.analysis.kernel import AnalysedKernel

    sequence = parse_transforms(names or [])
    if aligned < 1 or aligned & (aligned - 1):
        raise FarmError(f"--aligned {aligned} is not a power of two")
    if block is not None and not 1 <= block <= 1024:
        raise FarmError(f"--block {block} is not a number of threads from 1 to 1024")
    text, module = _read(file)
    assumptions = Assumptions(aligned, no_alias, threads=block)
    transformed, idle = transforms.apply(module, sequence, assumptions)
    kernels = module.kernels.values() if idle else ()
    waiting = [
        each.name for each in kernels if AnalysedKernel.analyse(each, module, assumptions).demands.waits_for_blocks
    ]
    for name in idle:
        unproved = [flag for flag, given in (("--aligned", aligned > 1), ("--no-alias", no_alias)) if not given]
        hint = f"; it may need {' or '.join(unproved)}" if unproved and name.startswith("vec") else ""
        hint = f"; {waiting[0]} may wait for other blocks, so a change could hang it" if waiting else hint
        note(f"warning: {name} does not apply to {file}, and changed nothing{hint}")
    new_text = text.decode(errors="replace") if len(idle) == len(sequence) else str(transformed)
    if as_json:
        output.print_json({"ptx": new_text, "applied": [name for name in sequence if name not in idle]})
    else:
        sys.stdout.write(new_text)

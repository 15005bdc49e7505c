"""`farm ptx`: one function for each of its commands. Its docstring is the command's help."""

import sys
from argparse import Namespace
from pathlib import Path
from typing import Any

from farm.cli import output
from farm.files.reading import read_utf8
from farm.records.errors import FarmError
from farm.records.log import Subject
from farm.text.formatting import plain, table
from farm.text.options import parse_shape, parse_transforms
from ptxopt.actions import ACTIONS, STOP
from ptxopt.features import features as count_features
from ptxopt.parser import MAX_BYTES, parse
from ptxopt.syntax import Module, PtxError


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
    problem = f"has no one kernel {wanted!r}" if wanted else "has several kernels"
    raise FarmError(f"{path} {problem}; choose with --entry from {', '.join(names[:50])}")


def features(options: Namespace) -> int:
    """Count a kernel's 25 features."""
    _, module = _read(options.file)
    counted = count_features(module.kernels[_entry(options.file, module, options.entry)])
    if options.json:
        output.print_json(counted)
    else:
        print(table(("feature", "value"), [(name, str(value)) for name, value in counted.items()]))
    return 0


def predict(options: Namespace) -> int:
    """Show the transforms that a policy would apply to a kernel."""
    from farm.search.policy.loading import load_policy

    _, module = _read(options.file)
    entry = _entry(options.file, module, options.entry)
    subject = Subject(options.kernel or entry, parse_shape(options.shape) or {}, options.device or "")
    policy = load_policy(options.policy)
    assert policy is not None
    from farm.search.policy.agent import predict

    steps: list[dict[str, Any]] = []
    for action, probabilities in predict(policy, subject, count_features(module.kernels[entry])):
        ranked = sorted(ACTIONS, key=lambda name: -probabilities.get(name, -1))
        steps.append({"action": action, "top": {name: probabilities.get(name, 0.0) for name in ranked[:5]}})
    transforms = [str(step["action"]) for step in steps if step["action"] != STOP]
    if options.json:
        output.print_json({"transforms": transforms, "steps": steps})
    else:
        print(
            table(
                ("action", "likeliest"),
                [(step["action"], "  ".join(f"{name} {p:.3f}" for name, p in step["top"].items())) for step in steps],
            )
        )
        print(f"\ntransforms: {' '.join(transforms) or 'none'}")
    return 0


def apply(options: Namespace) -> int:
    """Transform every kernel of a module, and print the new PTX."""
    from ptxopt import transforms
    from ptxopt.analysis.assumptions import Assumptions
    from ptxopt.analysis.kernel import AnalysedKernel

    sequence = parse_transforms(options.transforms)
    if options.aligned < 1 or options.aligned & (options.aligned - 1):
        raise FarmError(f"--aligned {options.aligned} is not a power of two")
    if options.block is not None and not 1 <= options.block <= 1024:
        raise FarmError(f"--block {options.block} is not a number of threads from 1 to 1024")
    text, module = _read(options.file)
    assumptions = Assumptions(options.aligned, options.no_alias, threads=options.block)
    transformed, idle = transforms.apply(module, sequence, assumptions)
    kernels = module.kernels.values() if idle else ()
    waiting = [
        each.name for each in kernels if AnalysedKernel.analyse(each, module, assumptions).demands.waits_for_blocks
    ]
    for name in idle:
        unproved = [
            flag for flag, given in (("--aligned", options.aligned > 1), ("--no-alias", options.no_alias)) if not given
        ]
        hint = f"; it may need {' or '.join(unproved)}" if unproved and name.startswith("vec") else ""
        hint = f"; {waiting[0]} may wait for other blocks, so a change could hang it" if waiting else hint
        print(plain(f"warning: {name} does not apply to {options.file}, and changed nothing{hint}"), file=sys.stderr)
    new_text = text.decode(errors="replace") if len(idle) == len(sequence) else str(transformed)
    if options.json:
        output.print_json({"ptx": new_text, "applied": [name for name in sequence if name not in idle]})
    else:
        sys.stdout.write(new_text)
    return 0

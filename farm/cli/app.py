"""The command line's grammar, and the exit status. Each command imports only what it uses."""

import argparse
import os
import signal
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NoReturn

from farm.cli import commands, ptx_commands, store_commands, table_commands
from farm.records.errors import FarmError, NoResultError
from farm.records.measurement import STATUSES
from farm.records.passwords import hidden
from farm.sweep.summary import INTERRUPTED
from farm.text.formatting import plain
from farm.text.options import DEFAULT_TRIALS

_OPTIONS: dict[str, dict[str, object]] = {
    "--shape": {"metavar": "M=64,N=64", "help": "the shape, or those of its variables that pick it"},
    "--device": {"metavar": "NAME", "help": "cpu, cuda, opencl, emulator:sm_90, or words of a device's name"},
    "--strategy": {"metavar": "NAME", "default": "auto", "help": "auto (default), random, grid, tpe, gp or rl"},
    "--policy": {"metavar": "FILE", "type": Path, "help": "from `farm train`, or a checkpoint in the Chronos layout"},
    "--version": {"metavar": "V", "dest": "kernel_version", "help": "a version of the kernel, or its first characters"},
    "--force": {"action": "store_true", "help": "replace even what the farm did not write, or what was edited since"},
    "--address": {
        "metavar": "RAY",
        "help": "an existing Ray cluster: HOST:PORT or auto (default: this machine's workers)",
    },
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        """A store's URL may have been given in the wrong place."""
        super().error(hidden(message))


def _add_compile_options(command: argparse.ArgumentParser) -> None:
    add = command.add_argument
    add("model", metavar="MODEL.onnx", type=Path)
    add("--to", metavar="DIR", type=Path, required=True)
    add("--target", metavar="c", action="append", help="c (default), cuda, opencl, wasm or metal; or several")
    levels = "0 plain, 1 fused, 2 scheduled (default), 3 tuned (default with --time)"
    add("-O", dest="level", type=int, choices=range(4), help=levels)
    add("--time", metavar="2m", help="for all tuning (default 2m)")
    add("--trials", metavar="N", type=int, help="new candidates for each operator, at most")
    add("--threads", metavar="N", type=int, default=1, help="cores that the CPU's code uses (default 1)")
    add("--dim", "--shape", metavar="NAME=128", action="append", help="fix symbolic dimensions")
    add("--batch", metavar="1,32", help="the sizes of a symbolic batch to make code for; any other still runs")
    add("--int8", metavar="CALIBRATION.npz", type=Path, help="quantize, with ranges from these sample inputs")
    add("--symmetric", action="store_true", help="quantize with no zero point")
    add("--direct", action="store_true", help="sum convolutions as they are defined, and never by Winograd's method")
    add("--custom", metavar="OPS.py", type=Path, action="append", help="a file that defines custom operators")
    add("--profile", action="store_true", help="time each operator in the generated code, and report")
    add("--name", default="model", help="what the library's functions begin with (default model)")


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="farm", description="Find the fastest correct version of a compute kernel.", allow_abbrev=False
    )
    parser.add_argument("--version", action="store_true", help="print the version")
    parser.set_defaults(db=None, json=False, command=None)
    subparsers = parser.add_subparsers(metavar="COMMAND")

    def add_shared(to: argparse.ArgumentParser) -> None:
        # Suppressed defaults let these stand before the command's name or after it.
        store = "the store: a file or a postgresql:// URL (default: $FARM_DB, or farm.db)"
        to.add_argument("--db", metavar="URL", default=argparse.SUPPRESS, help=store)
        to.add_argument("--json", action="store_true", default=argparse.SUPPRESS, help="print one JSON value")

    def add(
        name: str, run: Callable[[argparse.Namespace], int], *options: str, under: Any = subparsers
    ) -> argparse.ArgumentParser:
        command: argparse.ArgumentParser = under.add_parser(
            name, help=run.__doc__, description=run.__doc__, allow_abbrev=False
        )
        command.set_defaults(command=run)
        for option in options:
            command.add_argument(option, **_OPTIONS[option])  # type: ignore[arg-type]
        add_shared(command)
        return command

    add_shared(parser)
    tune = add("tune", commands.tune, "--shape", "--device", "--address", "--strategy", "--policy")
    tune.add_argument("spec", metavar="SPEC", type=Path)
    each = "for each shape and device model"
    tune.add_argument("--trials", metavar="N", type=int, help=f"new candidates {each} (default {DEFAULT_TRIALS})")
    tune.add_argument("--time", metavar="90s", help=f"search time {each}")
    tune.add_argument("--seed", metavar="S", type=int, help="the strategy's seed (default: a random one)")

    sweep = add("sweep", commands.sweep, "--address", "--force")
    sweep.add_argument("file", metavar="SWEEP.toml", type=Path)
    summary = "the file for the outcome, or its folder (default: SWEEP.summary.json here)"
    sweep.add_argument("--summary", metavar="PATH", type=Path, help=summary)
    add("report", commands.report, "--force").add_argument("--to", metavar="FILE.html", type=Path, required=True)

    best = add("best", commands.best, "--shape", "--device", "--version")
    best.add_argument("kernel", metavar="KERNEL", nargs="?")
    best.add_argument("--nearest", action="store_true", help="answer with the tuned shape nearest to --shape")

    trials = add("trials", commands.trials)
    trials.add_argument("kernel", metavar="KERNEL", nargs="?")
    trials.add_argument("--run", metavar="ID", type=int)
    trials.add_argument("--status", type=str.lower, choices=STATUSES)
    trials.add_argument("--csv", action="store_true")
    trials.add_argument("--t4", action="store_true", help="JSON in the T4 results format")

    forget = add("forget", store_commands.forget, "--version")
    forget.add_argument("kernel", metavar="KERNEL", nargs="?")
    forget.add_argument("--run", metavar="ID", type=int, help="a search or an import, as `farm trials` numbers it")
    forget.add_argument("--yes", "-y", "--force", action="store_true", help="do not ask")
    add("accept", store_commands.accept, "--shape", "--device").add_argument("kernel", metavar="KERNEL")

    export = add("export", commands.export, "--shape", "--device", "--version", "--force")
    export.add_argument("kernel", metavar="KERNEL")
    export.add_argument("--to", metavar="DIR", type=Path, required=True)

    evidence = add("evidence", commands.evidence, "--shape", "--device", "--version", "--force")
    evidence.add_argument("kernel", metavar="KERNEL")
    evidence.add_argument("--to", metavar="DIR", type=Path, required=True)
    evidence.add_argument("--passes", metavar="N", type=int, default=5, help="of the sustained run (default 5)")
    evidence.add_argument("--duration", metavar="3s", default="3s", help="the least that all passes take (default 3s)")
    for name, usual in (("blocks", 160), ("threads", 256), ("iterations", 20_000)):
        evidence.add_argument(
            f"--{name}", metavar="N", type=int, default=usual, help=f"of INT6's compute_peak (default {usual})"
        )

    run = add("run", commands.run, "--shape", "--device")
    run.add_argument("spec", metavar="SPEC", type=Path)
    run.add_argument("--config", metavar="TILE=8,UNROLL=2", help="the values that differ from the default")
    run.add_argument("--transforms", metavar="vec_ld,vec_st", help="a sequence of PTX transforms")
    run.add_argument("--debug", action="store_true", help="build with -g; call in this process, with no deadline")

    show = add("show", commands.show, "--shape", "--device")
    show.add_argument("spec", metavar="SPEC", type=Path)
    show.add_argument("--config", metavar="ROWS=8,UNROLL=2", help="the values that differ from the default")
    show.add_argument("--space", action="store_true", help="the parameters, their values and the constraints")
    show.add_argument("--schedule", action="store_true", help="the steps (the default, with the source)")
    show.add_argument("--ir", metavar="PASS", nargs="?", const="", help="the loop IR after this pass, or after all")
    show.add_argument("--source", action="store_true")

    _add_compile_options(add("compile", commands.compile_, "--device", "--address", "--force"))
    add("doctor", commands.doctor, "--address")

    import_ = add("import", table_commands.import_)
    import_.add_argument("files", metavar="FILE", type=Path, nargs="+")
    replay = add("replay", table_commands.replay, "--strategy", "--policy")
    replay.add_argument("table", metavar="TABLE", type=Path)
    replay.add_argument("--trials", metavar="N", type=int, default=DEFAULT_TRIALS, help="default %(default)s")
    replay.add_argument("--seeds", metavar="K", type=int, default=10, help="searches, with seeds from 0 (default 10)")
    replay.add_argument("--in-flight", metavar="N", type=int, default=1, help="trials under way at once (default 1)")
    replay.add_argument("--noise", metavar="0.03", type=float, default=0, help="relative noise on the times told")
    for command in (import_, replay):
        command.add_argument("--kernel", metavar="NAME", help="default: what the file says, or its folder's name")
        command.add_argument("--device", metavar="NAME", help="default: what the file says, or its name")
        command.add_argument("--shape", metavar="M=64,N=64", help="the shape that was measured, if it is known")
        command.add_argument("--parameters", metavar="A,B", help="a table's columns that are parameters")

    convert = add("convert", table_commands.convert, "--force")
    convert.add_argument("file", metavar="T1.json", type=Path)
    convert.add_argument("--to", metavar="SPEC", type=Path, required=True)
    convert.add_argument("--source", metavar="FILE", type=Path, help="the kernel, if it is not where the T1 file says")

    train = add("train", commands.train, "--force")
    train.add_argument("kernels", metavar="KERNEL", nargs="*", help="default: all")
    train.add_argument("--to", metavar="FILE", type=Path, required=True)
    train.add_argument("--time", metavar="5m", help="train for at most so long")
    held = "the share of devices and shapes to score on and not train on (default %(default)s)"
    train.add_argument("--hold-out", metavar="SHARE", type=float, default=0.2, help=held)
    train.add_argument("--estimates", action="store_true", help="also learn from the emulator's estimates")
    train.add_argument("--seed", metavar="S", type=int, default=0)

    ptx = subparsers.add_parser("ptx", help="Work on a PTX file.").add_subparsers(metavar="COMMAND", required=True)
    features = add("features", ptx_commands.features, under=ptx)
    predict = add("predict", ptx_commands.predict, under=ptx)
    for command in (features, predict):
        command.add_argument("file", metavar="FILE", type=Path)
        command.add_argument("--entry", metavar="NAME", help="the kernel, if the module has several")
    predict.add_argument("--policy", required=True, **_OPTIONS["--policy"])  # type: ignore[arg-type]
    predict.add_argument("--kernel", metavar="NAME", help="its name in the store (default: the entry's)")
    predict.add_argument("--device", metavar="NAME", help="the device's whole name in the store")
    predict.add_argument("--shape", metavar="M=64,N=64")
    apply = add("apply", ptx_commands.apply, under=ptx)
    apply.add_argument("file", metavar="FILE", type=Path)
    apply.add_argument("transforms", metavar="TRANSFORM", nargs="*")
    apply.add_argument("--aligned", metavar="BYTES", type=int, default=1, help="assume it of every pointer argument")
    apply.add_argument("--no-alias", action="store_true", help="assume that pointer arguments do not overlap")
    apply.add_argument("--block", metavar="THREADS", type=int, help="the block size that a register budget must fit")
    return parser


def main(arguments: Sequence[str]) -> int:
    parser = _parser()
    options, unknown = parser.parse_known_args(arguments)
    if unknown:  # argparse would repeat them all, and one may be a URL with a password
        parser.error(f"unrecognized argument: {unknown[0].partition('=')[0].partition('://')[0]}")
    if options.version:
        from importlib import metadata

        print(f"kernelfarm {metadata.version('kernelfarm')}")
        return 0
    if options.command is None:
        parser.error("name a command")
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.default_int_handler)
    try:
        status: int = options.command(options)
        sys.stdout.flush()
    except FarmError as error:
        print(f"farm: error: {plain(hidden(str(error)))}", file=sys.stderr)
        return 1 if isinstance(error, NoResultError) else 2
    except KeyboardInterrupt:
        return INTERRUPTED
    except BrokenPipeError:  # as in `farm trials | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
    return status

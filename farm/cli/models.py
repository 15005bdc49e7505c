"""`farm compile`, the command that compiles a neural network."""

from argparse import Namespace
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from farm.cli import output
from farm.cli.parameters import Address, Db, Device, Devices, Force, Json, RuntimeEnv, ToFolder, Wait
from farm.records.extras import import_extra
from farm.text.formatting import note


def compile_(
    model: Annotated[Path, Argument(metavar="MODEL.onnx", help="The model to compile.")],
    to: ToFolder,
    target: Annotated[list[str] | None, Option(metavar="c", help="c (default), cuda, opencl, wasm, metal.")] = None,
    cpu: Annotated[list[str] | None, Option(metavar="x86-64-v3", help="CPUs to build for. Default: this one.")] = None,
    level: Annotated[int | None, Option("-O", min=0, max=3, help="0 plain, 1 fused, 2 scheduled, 3 tuned.")] = None,
    time: Annotated[str | None, Option(metavar="2m", help="Time for all tuning; implies -O3. Default: 2m.")] = None,
    trials: Annotated[int | None, Option(metavar="N", help="The most new candidates for each operator.")] = None,
    threads: Annotated[int, Option(metavar="N", help="Cores that the CPU code uses.")] = 1,
    dim: Annotated[list[str] | None, Option("--dim", "--shape", metavar="NAME=1..512", help="A size or range.")] = None,
    batch: Annotated[str | None, Option(metavar="1,32", help="Batch sizes to optimize for; others still run.")] = None,
    int8: Annotated[Path | None, Option(metavar="SAMPLES.npz", help="Quantize, calibrating on these inputs.")] = None,
    symmetric: Annotated[bool, Option("--symmetric", help="Quantize with no zero point.")] = False,
    direct: Annotated[bool, Option("--direct", help="Never use Winograd's method for convolutions.")] = False,
    custom: Annotated[list[Path] | None, Option(metavar="OPS.py", help="A file of custom operators.")] = None,
    profile: Annotated[bool, Option("--profile", help="Time each operator in the generated code.")] = False,
    name: Annotated[str, Option(metavar="PREFIX", help="The prefix of the library's functions.")] = "model",
    device: Device = None,
    devices: Devices = None,
    address: Address = None,
    wait: Wait = None,
    runtime_env: RuntimeEnv = False,
    force: Force = False,
    db: Db = None,
    as_json: Json = False,
) -> None:
    """Turn an ONNX model into a library that runs without the farm, at -O2 by default."""
    given = Namespace(**locals())
    import_extra("onnx", "onnx", "reading a model")
    from farm.models.compiling import compile_model
    from farm.models.options import compile_options
    from farm.models.summary import summary

    order = compile_options(given)
    if order.level < 3 and (time or trials or address):
        note(f"note: -O{order.level} does not tune, so --time, --trials and --address do nothing")
    with output.stdout_to_stderr():
        manifest, timings = compile_model(order, note)
    if as_json:
        output.print_json({**manifest, "timings": timings})
    else:
        print(summary(order.folder, manifest, timings))

"""The arguments and options that several commands share, as Typer reads them from annotations."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from farm.text.options import chosen_device

Spec = Annotated[Path, Argument(metavar="SPEC", help="The kernel's TOML spec.")]
KernelName = Annotated[str, Argument(metavar="KERNEL", help="The kernel's name in the store.")]
AnyKernel = Annotated[str | None, Argument(metavar="[KERNEL]", help="The kernel's name in the store.")]

Db = Annotated[
    str | None, Option(metavar="URL", help="The store: a file or a Postgres URL. Default: $FARM_DB or farm.db.")
]
Json = Annotated[bool, Option("--json", help="Print one JSON value.")]
Shape = Annotated[str | None, Option(metavar="M=64,N=64", help="A shape, or enough of its variables to pick one.")]
Device = Annotated[
    str | None,
    Option(
        metavar="NAME",
        callback=chosen_device,
        help="cpu, cuda, emulator:sm_90, or words of a device's name. Default: $FARM_DEVICE.",
    ),
]
Version = Annotated[str | None, Option(metavar="V", help="A version of the kernel, or its first characters.")]
Config = Annotated[
    str | None, Option(metavar="TILE=8,UNROLL=2", help="The values that differ from the default, then any transforms.")
]
Strategy = Annotated[str, Option(metavar="NAME", help="A search strategy, such as auto, random or grid.")]
Policy = Annotated[Path | None, Option(metavar="FILE", help="A policy from `farm train`, or a Chronos checkpoint.")]
Address = Annotated[str | None, Option(metavar="RAY", help="A running Ray cluster, HOST:PORT or auto. Default: local.")]
Devices = Annotated[int | None, Option(metavar="N", help="The most devices of each model to take. Default: all.")]
Wait = Annotated[
    str | None, Option(metavar="10m", help="How long to wait for a cluster's node, or for a device that others hold.")
]
RuntimeEnv = Annotated[bool, Option("--runtime-env", help="Have Ray bring the farm to nodes that have only Ray.")]
ToFolder = Annotated[Path, Option(metavar="DIR", help="The folder to write.")]
Force = Annotated[bool, Option("--force", help="Replace even files that the farm did not write, or that were edited.")]

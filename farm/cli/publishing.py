"""The commands that write stored results to files: `export`, `evidence` and `report`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from farm.cli import output
from farm.cli.parameters import Db, Device, Force, Json, KernelName, Shape, ToFolder, Version
from farm.text.formatting import note, size_text
from farm.text.options import parse_duration, parse_shape


def export(
    kernel: KernelName,
    to: Annotated[Path, Option(metavar="DIR", help="The folder to write, or with --table the file.")],
    shape: Shape = None,
    device: Device = None,
    version: Version = None,
    table: Annotated[
        str | None, Option(metavar="M", help="Write only the configs, by this shape variable, as vLLM reads them.")
    ] = None,
    force: Force = False,
    db: Db = None,
    as_json: Json = False,
) -> None:
    """Write a winner's source and binary to a folder, or several winners with a dispatcher."""
    from farm.export.exporting import export
    from farm.export.ranges import summary
    from farm.results.answers import Question

    question = Question(kernel, parse_shape(shape), device, version)
    if table is not None:
        from farm.export.table import export_table

        path, configs = export_table(db, question, table.strip(), to, force, note)
        output.print_answer(as_json, configs, f"{path}: configs for {table.strip()} = {', '.join(configs)}")
        return
    manifest = export(db, question, to, force, note)
    if not manifest["files"]:
        note("note: this result is imported, so the store has its config and time, but no source or binary")
    written = [*manifest["files"], *manifest.get("header_files", ())]
    names = dict.fromkeys("".join(name.partition("/")[:2]) for name in ["kernel.json", *written])
    output.print_answer(as_json, manifest, "\n".join([f"{to}: {', '.join(names)}", *summary(manifest)]))


def evidence(
    kernel: KernelName,
    to: ToFolder,
    shape: Shape = None,
    device: Device = None,
    version: Version = None,
    passes: Annotated[int, Option(metavar="N", help="Passes of the sustained run.")] = 5,
    duration: Annotated[str, Option(metavar="3s", help="The least time that all passes take together.")] = "3s",
    blocks: Annotated[int, Option(metavar="N", help="Blocks of the INT6 compute_peak kernel.")] = 160,
    threads: Annotated[int, Option(metavar="N", help="Threads in each block of compute_peak.")] = 256,
    iterations: Annotated[int, Option(metavar="N", help="Iterations of compute_peak.")] = 20_000,
    force: Force = False,
    db: Db = None,
    as_json: Json = False,
) -> None:
    """Write which checks and measurements a winner has passed, as JSON and Markdown."""
    from farm.evidence.gathering import Effort, write_evidence
    from farm.results.answers import Question

    effort = Effort(passes, parse_duration(duration, "duration"), blocks, threads, iterations)
    question = Question(kernel, parse_shape(shape), device, version)
    record = write_evidence(db, question, effort, to, force, note)
    for text in record["notes"]:
        note(f"note: {text}")
    gates = ", ".join(f"{name} {'yes' if holds else 'no'}" for name, holds in record["gates"].items())
    output.print_answer(as_json, record, f"{to}: evidence.json, evidence.md\n{gates}")


def report(
    to: Annotated[Path, Option(metavar="FILE.html", help="The file to write.")],
    force: Force = False,
    db: Db = None,
    as_json: Json = False,
) -> None:
    """Write the store's winners, regressions and sweeps as one HTML file."""
    from farm.report.page import write_report

    size = write_report(db, to, force)
    output.print_answer(as_json, {"file": str(to), "bytes": size}, f"{to}: {size_text(size)}")

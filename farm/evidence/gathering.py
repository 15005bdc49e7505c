"""Gathers a winner's evidence, judges the gates, and writes the two files."""

import contextlib
import functools
import json
import math
import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from farm.db import queries
from farm.db.database import Database
from farm.db.location import Location
from farm.db.queries import Row
from farm.db.run_storage import stored_build
from farm.evidence import rates, static
from farm.evidence.markdown import is_markdown, markdown
from farm.evidence.sustained import SustainedRunner
from farm.export.exporting import require_one
from farm.files import overwriting
from farm.records.atomic import replace_files
from farm.records.errors import FarmError
from farm.records.job import Build
from farm.results import answers
from farm.results.result import result_of
from farm.workers.locks import telling_of_waits
from kernelgen.sparse.kernel import VARIANTS, operations, peak_operations

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Effort:
    """The length of the sustained run of `farm evidence`, and the launch size of its peak kernel."""

    passes: int
    seconds: float
    blocks: int  # these three are for compute_peak
    threads: int
    iterations: int

    def __post_init__(self) -> None:
        for name, most in (("passes", 10_000), ("blocks", 1 << 20), ("threads", 512), ("iterations", 2**31 - 1)):
            if not 0 < getattr(self, name) <= most:
                raise FarmError(f"--{name} {getattr(self, name)} is not from 1 to {most}")
        if self.threads % 32:
            raise FarmError(f"--threads {self.threads} is not a number of whole warps; give a multiple of 32")


def _int6(row: Row, build: Build, effort: Effort, real: rates.Run | None, peak: rates.Run | None) -> dict[str, Any]:
    """Logical operations are those of the dense product, 2 M N K. The hardware's count every pass and the padding."""
    config, sizes = row["config"], [row["shape"][name] for name in "MNK"]
    passes, looped = (
        VARIANTS[config["VARIANT"]][1],
        peak_operations(config, effort.blocks, effort.threads, effort.iterations),
    )
    nbytes = sum(arg.nbytes for arg in build.args)
    streamed = {"logical_tops": 2 * math.prod(sizes) / 1e12, "hardware_tops": operations(config, *sizes) / 1e12}
    modes: dict[str, Any] = {
        "compute_peak": {
            **{name: getattr(effort, name) for name in ("blocks", "threads", "iterations")},
            **rates.throughput(peak, {"logical_tops": looped / 1e12, "hardware_tops": passes * looped / 1e12}),
            "power": rates.power(peak),
            "run": peak,
        },
        "real_data": {"bytes": nbytes, **rates.throughput(real, {**streamed, "gbytes_per_s": nbytes / 1e9})},
    }
    fast, slow = (mode["logical_tops"] for mode in modes.values())
    return {"variant": config["VARIANT"], "passes": passes, **modes, "slowdown": fast / slow if fast and slow else None}


def _gates(row: Row, record: dict[str, Any]) -> dict[str, bool]:
    resources, instructions, run = record["resources"], record["instructions"], record["run"]
    return {
        "measured": row["evidence"] == "measured" or run is not None,
        "expected_instructions": bool(instructions["expected"]) and not instructions["missing"],
        "no_spills": resources["spill_store_bytes"] == resources["spill_load_bytes"] == 0,
        "registers_below_128": resources["registers"] is not None and resources["registers"] < 128,
        "real_data": run is not None,
        "power_representative": record["power"]["representative"],
    }


def _gather(row: Row, build: Build | None, effort: Effort) -> dict[str, Any]:
    notes: list[str] = []
    is_int6 = str(row["spec"].get("op", "")).strip().lower().replace("-", "_") == "int6_sparse_matmul"
    has_variants, run, peak = is_int6 and "VARIANT" in row["config"], None, None
    if build is None:
        notes.append("this result is imported, so there is no binary to read or to run")
    else:
        with SustainedRunner(row, notes) as runner:
            run = runner.run(build, effort.passes, effort.seconds)
            if has_variants:
                peak = runner.run_peak(
                    build, effort.blocks, effort.threads, effort.iterations, effort.passes, effort.seconds
                )
    if run and len({each["checksum"] for each in run["passes"]}) > 1:
        notes.append("the passes' checksums differ, so the kernel does not give the same bits every time")
    if run and any("file" in arg for arg in row["spec"].get("args", ())):
        notes.append("the store does not keep data files, so the run had random data in their place")
    amounts = {name: row[key] and row[key] / 1e9 for name, key in (("gflops", "flops"), ("gbytes_per_s", "bytes"))}
    record = {
        "format_version": FORMAT_VERSION,
        **result_of(row),
        **{key: row[key] or None for key in ("target", "toolchain", "driver")},
        "resources": static.resources(build, row["resources"] or {}),
        "instructions": static.instructions(build, is_int6, notes),
        "run": run,
        "power": rates.power(run),
        "throughput": rates.throughput(run, {"calls_per_s": 1, **amounts}),
        "int6": _int6(row, build, effort, run, peak) if has_variants and build else None,
        "notes": notes,
    }
    return record | {"gates": _gates(row, record)}


def _is_record(kernel: str, content: bytes) -> bool:
    with contextlib.suppress(ValueError, TypeError, KeyError):
        return bool((record := json.loads(content))["kernel"] == kernel and record["gates"])
    return False


def write_evidence(
    db: str | os.PathLike[str] | None,
    question: answers.Question,
    effort: Effort,
    folder: Path,
    force: bool,
    note: Callable[[str], None],
) -> dict[str, Any]:
    """Returns what evidence.json holds."""
    with Database(Location.parse(db), writable=False) as database:
        require_one(rows := answers.select(database, question, note))
        kernel = rows[0]["kernel"]
        row, _ = queries.winner_with_files(database, kernel, min(rows, key=lambda row: row["time_ms"])["id"])
        with database.reading() as connection:
            build = None if row["evidence"] == "imported" else stored_build(connection, row["id"])
    try:
        # Before the run, which may be long.
        for name, is_own in (("evidence.json", _is_record), ("evidence.md", is_markdown)):
            overwriting.require_file(
                folder / name, f"the evidence of {kernel}", functools.partial(is_own, kernel), force
            )
        folder.mkdir(parents=True, exist_ok=True)
        with telling_of_waits(note):
            record = _gather(row, build, effort) | {"seal": overwriting.SEAL}
        texts = {
            "evidence.json": json.dumps(record, indent=2),
            "evidence.md": f"{markdown(record)}\n<!-- {overwriting.SEAL} -->",
        }
        replace_files(
            files := {folder / name: overwriting.sealed(f"{text}\n".encode()) for name, text in texts.items()}
        )
    except OSError as error:
        raise FarmError(f"cannot write to {folder}: {error.strerror}; check --to") from None
    return dict(json.loads(files[folder / "evidence.json"]))

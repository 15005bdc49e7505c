"""Hand-written PTX: the C preprocessor applies the macros, and ptxas does the rest."""

import re
from pathlib import Path

from farm.records.job import Build, BuildJob
from farm.targets.c import toolchain as c_toolchain
from farm.targets.cuda import ptxas
from farm.workers.building.dependencies import run_compiler
from farm.workers.building.source import candidate_files, write_files

SOURCE, EXPANDED = "kernel.ptx.in", "kernel.i"

# To the preprocessor `%r`, `.x` and `.shared` hold the names r, x and shared, which a macro may have.
_GLUED_NAME = re.compile(rb"(?<=[%.])(?=[A-Za-z_])")
_SHIELD = b"kernelfarm_shield_"


def identify() -> str:
    c_toolchain.compiler()
    return ptxas.identify()


def _shielded(text: bytes) -> bytes:
    lines = text.split(b"\n")
    is_test = re.compile(rb"\s*#\s*(include|line|if|elif)\b").match
    return b"\n".join(line if is_test(line) else _GLUED_NAME.sub(_SHIELD, line) for line in lines)


def build(job: BuildJob, folder: Path) -> Build:
    if job.base:
        return ptxas.reassemble(job, job.base, folder)
    files = candidate_files(job, SOURCE)
    write_files({name: _shielded(text) for name, text in files.items()}, folder)
    macros = [flag for flag in job.sources.flags if flag.startswith(("-D", "-U"))]
    run_compiler(
        c_toolchain.compiler(), ["-E", "-undef", "-nostdinc", "-w", *macros, "-x", "c", SOURCE, "-o", EXPANDED], folder
    )
    return ptxas.assemble_written(job, folder, _without_markers((folder / EXPANDED).read_bytes()), {}, files)


def _without_markers(expanded: bytes) -> bytes:
    """Drop the preprocessor's line markers, and pad so that ptxas's line numbers are the user's where they can be."""
    lines: list[bytes] = []
    for line in expanded.replace(_SHIELD, b"").split(b"\n"):
        if marker := re.match(rb'# (\d+) "(.*)"', line):
            if marker[2] == SOURCE.encode() or marker[2].startswith(b"<"):
                continue
            lines = lines if any(lines) else []
            lines += [b""] * (int(marker[1]) - 1 - len(lines))
        else:
            lines.append(line)
    return b"\n".join(lines)

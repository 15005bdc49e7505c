"""What a CUDA build shows without a GPU: its resources and its instructions."""

import collections
import re
from collections.abc import Mapping
from typing import Any

from farm.records.errors import FarmError
from farm.records.job import Build
from farm.targets.cuda.ptxas import CUBIN, PTX
from farm.targets.cuda.sass import disassemble
from farm.workers.building import elf

_RESOURCES = (
    "registers",
    "spill_store_bytes",
    "spill_load_bytes",
    "shared_bytes",
    "dynamic_shared_bytes",
    "constant_bytes",
)
_CLASSES = {
    "tensor_dense": r"[BDHIOQ]G?MMA(?!.*\.SP\b)",
    "tensor_sparse": r"[BDHIOQ]G?MMA.*\.SP\b",
    "shift": r"U?(SHF|SHL|SHR)\b|IMAD\.SHL",
    "logic": r"U?LOP3?\b",
    "integer_add": r"U?(IADD3?|VIADD)\b|IMAD\.IADD",
    "fma": r"FFMA|DFMA|HFMA2(?!\.MMA)",
    "matrix_load": r"LDSM",
    "asynchronous_copy": r"LDGSTS",
    "global_store": r"(STG?|ATOMG?|REDG?)\b",
}
# What in the PTX should leave a trace in the machine code.
_PROMISES = {
    "tensor_sparse": rb"\bmma\.sp",
    "tensor_dense": rb"\b(w?mma\.sync|wmma\.mma)",
    "matrix_load": rb"\bldmatrix\.",
    "asynchronous_copy": rb"\bcp\.async\.c[ag]",
    "global_store": rb"\b(st|atom|red)(\.\w+)*\.global",
}


def resources(build: Build | None, stored: Mapping[str, Any]) -> dict[str, Any]:
    """Of several kernels, the most that any takes. Constant memory includes the parameters."""
    if build is None or CUBIN not in build.files:
        return dict.fromkeys(_RESOURCES)
    banks = [each for each in elf.sections(build.files[CUBIN]) if each.name.startswith(".nv.constant")]
    common = sum(each.size for each in banks if each.name.count(".") == 2)
    own = [sum(each.size for each in banks if each.name.endswith(f".{launch.function}")) for launch in build.launches]
    dynamic = max(launch.geometry.shared_bytes for launch in build.launches if launch.geometry)
    return {name: stored.get(name) for name in _RESOURCES} | {
        "dynamic_shared_bytes": dynamic,
        "constant_bytes": common + max(own),
    }


def instructions(build: Build | None, must_be_sparse: bool, notes: list[str]) -> dict[str, Any]:
    """Counts of those that stand in the launched kernels' code, not of how often they run."""
    unknown = dict.fromkeys([*_CLASSES, "total", "opcodes", "expected", "missing"])
    if build is None or CUBIN not in build.files:
        return unknown
    try:
        kernels = disassemble(build.files[CUBIN])
    except FarmError as error:
        notes.append(f"the instructions are not counted: {error}")
        return unknown
    functions = dict.fromkeys(launch.function for launch in build.launches)
    names = [each.name for function in functions for each in kernels.get(function, ())]
    counts = {kind: sum(bool(re.match(pattern, name)) for name in names) for kind, pattern in _CLASSES.items()}
    # A module may hold kernels that this build does not launch.
    parts = re.split(rb"(?=\.entry\b)", re.sub(rb"//.*", b"", build.files[PTX]))
    code = b"".join(
        part for part in parts if (found := re.match(rb"\.entry\s+([\w$]+)", part)) and found[1].decode() in functions
    )
    expected = [
        kind
        for kind, pattern in _PROMISES.items()
        if re.search(pattern, code) or (must_be_sparse and kind == "tensor_sparse")
    ]
    opcodes = collections.Counter(name if "MMA" in name else name.partition(".")[0] for name in names)
    missing = [kind for kind in expected if not counts[kind]]
    return counts | {
        "total": len(names),
        "opcodes": dict(opcodes.most_common()),
        "expected": expected,
        "missing": missing,
    }

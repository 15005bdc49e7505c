"""The evidence for people to read."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from farm.evidence.rates import ACTIVE_PERCENT, BUSY_PERCENT, ENOUGH_SAMPLES
from farm.records.candidate import assignments
from farm.text.formatting import plain

_GATES = {
    "measured": "a real device has timed it",
    "expected_instructions": "each kind of instruction that it should have is in the machine code",
    "no_spills": "ptxas spilled no register",
    "registers_below_128": "a thread uses fewer than 128 registers",
    "real_data": "the run below streamed its arguments from memory",
    "power_representative": f"at least {ENOUGH_SAMPLES} samples at {ACTIVE_PERCENT}% utilisation or more, "
    f"whose mean is at least {BUSY_PERCENT}%",
}


def _text(value: Any) -> str:
    if value is None:
        return "not measured"
    if isinstance(value, bool | float):
        return ("no", "yes")[value] if isinstance(value, bool) else f"{value:.4g}"
    written = ", ".join(map(str, value)) or "none" if isinstance(value, list) else str(value)
    return re.sub(r"[\\`*\[\]<>|&~!]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", " ".join(plain(written).split()))


def _table(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> str:
    lines = [header, ["---"] * len(header), *([*map(_text, row)] for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _figures(values: Mapping[str, Any]) -> str:
    return _table(
        ("figure", "value"),
        (pair for pair in values.items() if not isinstance(pair[1], dict) and pair[0] not in ("run", "opcodes")),
    )


def _passes(run: Mapping[str, Any] | None) -> str:
    if run is None:
        return "Not run."
    rows = (
        (at, its["calls"], its["time_ms"], its["checksum"], its["disturbed"] or "no")
        for at, its in enumerate(run["passes"], 1)
    )
    return f"On {_text(run['device'])}.\n\n" + _table(("pass", "calls", "ms for a call", "checksum", "disturbed"), rows)


def is_markdown(kernel: str, content: bytes) -> bool:
    """Whether it is what `markdown` writes for this kernel."""
    return content.startswith(f"# {_text(kernel)} ".encode()) and b"\n## Gates\n" in content


def markdown(record: Mapping[str, Any]) -> str:
    winner = {
        "config": " ".join([assignments(record["config"]), *record["transforms"]]) or "none",
        f"time_ms when it was tuned ({record['evidence']})": record["time_ms"],
        **{key: record[key] or "unknown" for key in ("toolchain", "driver")},
    }
    parts = [
        f"# {_text(record['kernel'])} {_text(assignments(record['shape']))} on {_text(record['device'])}",
        _figures(winner),
        *(f"Note: {_text(note)}." for note in record["notes"]),
        "## Gates\n\nA gate that was not measured is false.",
        _table(("gate", "holds", "meaning"), ((name, holds, _GATES[name]) for name, holds in record["gates"].items())),
        f"## Resources, from ptxas\n\n{_figures(record['resources'])}",
        f"## Instructions in the machine code\n\n{_figures(record['instructions'])}",
        f"## Sustained run\n\n{_passes(record['run'])}",
        f"## Power, over the active samples\n\n{_figures(record['power'])}",
        f"## Throughput\n\n{_figures(record['throughput'])}",
    ]
    if int6 := record["int6"]:
        peak = int6["compute_peak"]
        parts += [
            f"## INT6\n\n{_figures(int6)}",
            f"### compute_peak: operands stay in registers\n\n{_figures(peak)}",
            _passes(peak["run"]),
            _figures(peak["power"]),
            f"### real_data: operands stream from global memory\n\n{_figures(int6['real_data'])}",
        ]
    return "\n\n".join(parts) + "\n"

"""Scores what `farm check` says of the bugs in triton_bugs.py, without importing Triton."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

SCRIPT = Path(__file__).with_name("triton_bugs.py")
KINDS = {name: kind for kind, name in re.findall(r'@planted\("(\w+)"\)\ndef (\w+)', SCRIPT.read_text())}


def faults_of(name: str, report: Mapping[str, Any]) -> list[dict[str, Any]]:
    return [each for each in report["checks"] if each["kernel"] == f"{name}_kernel" and each["status"] == "fault"]


def is_found(name: str, report: Mapping[str, Any]) -> bool:
    """As a fault of the right kind, at the right line."""
    lines, faults = SCRIPT.read_text().splitlines(), faults_of(name, report)
    return bool(faults) and all(
        (each["kind"], each["file"]) == (KINDS[name], str(SCRIPT)) and lines[each["line"] - 1].endswith(f"# {name}")
        for each in faults
    )

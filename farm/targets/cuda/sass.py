"""Reads a cubin's machine code, with nvdisasm."""

import re
import subprocess
import tempfile
from typing import NamedTuple

from farm.records.errors import FarmError
from farm.targets.cuda import toolkit

_LINE = re.compile(
    r"^\s*\.section\s+\.text\.([^,\s]+)|^(\.L\w+):|^\s+/\*[0-9a-f]+\*/\s+(?:@!?\w+\s+)?([A-Z][\w.]*)([^;]*);",
    re.MULTILINE,
)


class Instruction(NamedTuple):
    """One SASS instruction."""

    name: str  # with its modifiers, as in HMMA.16816.F32
    loop_start: int | None  # for a branch backwards, the place of its target

    @property
    def opcode(self) -> str:
        return self.name.partition(".")[0]


def disassemble(cubin: bytes) -> dict[str, list[Instruction]]:
    """By kernel. Raises `FarmError` if nvdisasm is missing or fails."""
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        done = subprocess.run(
            [toolkit.tool("nvdisasm"), "-c", file.name], capture_output=True, text=True, errors="replace"
        )
    if done.returncode:
        raise FarmError(f"nvdisasm failed: {done.stderr.strip()[:300]}")
    kernels: dict[str, list[Instruction]] = {}
    labels: dict[str, int] = {}
    current: list[Instruction] = []
    for kernel, label, name, operands in _LINE.findall(done.stdout):
        if kernel:
            current = kernels.setdefault(kernel, [])
        elif label:
            labels[label] = len(current)
        elif name != "NOP":
            target = re.search(r"\.L\w+", operands) if name.startswith("BRA") else None
            current.append(Instruction(name, labels.get(target[0]) if target else None))
    return kernels

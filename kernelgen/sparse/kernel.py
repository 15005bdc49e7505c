"""The space and the source of the kernel in kernel.cu."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kernelgen.compute.operator import Operator
from kernelgen.derive.knobs import Value, up_to
from kernelgen.derive.space import DerivedSpace
from kernelgen.machine import Gpu, Machine
from kernelgen.printers.names import entry_name
from kernelgen.printers.source import Launch, Source
from kernelgen.sparse.format import TILE_DEPTH, TILE_ROWS

# The bits of the instruction, and its passes.
VARIANTS: Mapping[Value, tuple[int, int]] = {"two_pass_int8": (8, 2), "two_pass_int4": (4, 2), "one_pass_int8": (8, 1)}


def operations(config: Mapping[str, Any], rows: int, columns: int, depth: int) -> int:
    """Those that the hardware does, counted as for dense operands: every pass, and the padding of whole blocks."""
    units = (config["ROW_WARPS"] * config["WARP_ROWS"], config["COLUMN_WARPS"] * config["WARP_COLUMNS"], TILE_DEPTH)
    m, n, k = (-(-size // unit) * unit for size, unit in zip((rows, columns, depth), units, strict=True))
    return int(2 * m * n * k * VARIANTS[config["VARIANT"]][1])


def peak_operations(config: Mapping[str, Any], blocks: int, threads: int, iterations: int) -> int:
    """The logical ones of a call of `compute_peak`."""
    return int(2 * config["WARP_ROWS"] * config["WARP_COLUMNS"] * TILE_DEPTH * blocks * threads // 32 * iterations)


@dataclass(frozen=True)
class SparseKernel:
    """The sparse tensor-core kernel for `int6_sparse_matmul`, at one shape on one GPU."""

    operator: Operator
    gpu: Gpu

    @classmethod
    def on(cls, operator: Operator, machine: Machine) -> "SparseKernel | None":
        return cls(operator, machine) if isinstance(machine, Gpu) and machine.capability >= 80 else None

    @property
    def _is_paired(self) -> bool:
        return self.operator.arguments[2].buffer.shape[-1] == 4

    @property
    def _nibble_type(self) -> str | None:
        """Later GPUs only emulate the 4-bit instruction."""
        low, high = self.operator.arguments[3].range or (-128, 127)
        kind = "s4" if low >= -8 and high <= 7 else "u4" if low >= 0 and high <= 15 else None
        return kind if self._is_paired and self.gpu.capability < 90 else None

    def space(self) -> DerivedSpace:
        m, n = self.operator.arguments[4].buffer.shape

        def values(usual: int, enough: float, every: tuple[int, ...]) -> tuple[int, ...]:
            return tuple(sorted(listed := up_to(enough, every), key=lambda value: value != min(usual, listed[-1])))

        parameters: dict[str, tuple[Value, ...]] = {
            "VARIANT": ("two_pass_int4",) * bool(self._nibble_type) + ("two_pass_int8", "one_pass_int8"),
            "ROW_WARPS": values(4, m / TILE_ROWS, (1, 2, 4, 8)),
            "COLUMN_WARPS": values(1, n / 8, (1, 2, 4)),
            "WARP_ROWS": values(32, m, (16, 32)),
            "WARP_COLUMNS": values(16, n, (8, 16, 32, 64)),
        }
        # What a thread holds: sums, two turns of weights with one decoded, and activations on their way.
        sums = 'WARP_ROWS * WARP_COLUMNS // 32 * (1 + (VARIANT == "two_pass_int4"))'
        registers = f"{sums} + 24 * WARP_ROWS // 16 + WARP_COLUMNS // ROW_WARPS <= 100"
        return DerivedSpace(
            parameters, (registers, "ROW_WARPS * COLUMN_WARPS <= 16", "COLUMN_WARPS * WARP_COLUMNS <= 128")
        )

    def source(self, name: str, given: Mapping[str, Any]) -> Source:
        config: dict[str, Any] = {key: given.get(key, values[0]) for key, values in self.space().parameters.items()}
        (m, n), (bits, passes) = self.operator.arguments[4].buffer.shape, VARIANTS[config.pop("VARIANT")]
        entry = entry_name(name)
        macros = {
            "ENTRY": f"{entry.rstrip('_')}_kernel",
            "M": m,
            "N": n,
            "K": self.operator.arguments[3].buffer.shape[1],
            **config,
            "BITS": bits,
            "PASSES": passes,
            "PAIRED": int(self._is_paired),
            "X_TYPE": f'"{self._nibble_type if bits == 4 else "s8"}"',
        }
        text = (
            "".join(f"#define {key} {value}\n" for key, value in macros.items())
            + Path(__file__).with_suffix(".cu").read_text()
        )
        blocks = -(-m // (config["ROW_WARPS"] * config["WARP_ROWS"])) * -(
            -n // (config["COLUMN_WARPS"] * config["WARP_COLUMNS"])
        )
        names, threads = (
            tuple(each.buffer.name for each in self.operator.arguments),
            32 * config["ROW_WARPS"] * config["COLUMN_WARPS"],
        )
        return Source(text, macros["ENTRY"], (), (Launch(macros["ENTRY"], names, (blocks, 1, 1), (threads, 1, 1), 0),))

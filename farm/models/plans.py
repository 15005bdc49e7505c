"""A model's steps on one target, and the distinct operators among them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from farm.models.cpus import CpuLevel
from farm.models.dimensions import Dimensions
from farm.models.options import CompileOptions
from farm.records.device import Device
from farm.records.digest import digest
from farm.spec.generator import Generator
from farm.spec.kernel import Kernel
from farm.spec.schema import KernelSpec
from farm.targets import TARGETS
from farm.workers.building.generated import machine_of
from kernelgen.compute.operator import Operator, identifier
from kernelgen.derive.structure import products_in
from kernelgen.expr.dtypes import size_of
from kernelgen.expr.lengths import product
from kernelgen.expr.nodes import TRUE, Buffer, Expr, Op, walk
from kernelgen.graph.caches import append_in_place
from kernelgen.graph.flow import Flow
from kernelgen.graph.int8 import Grid
from kernelgen.graph.steps import Step, steps_of
from kernelgen.machine import Cpu, Machine

_FLOPS_PER_BYTE = 4  # that a core does in the time that it takes to move one


@dataclass(frozen=True)
class Program:
    """A model's steps at one batch size."""

    batch: int
    flow: Flow
    steps: Sequence[Step]
    direct: "Program | None" = None  # for data that does not suit Winograd's method, if it uses that
    condition: Expr = TRUE  # on the symbolic dimensions. A call takes the first programs whose condition it meets


@dataclass
class Piece:
    """One operator, which may serve several steps. It is tuned and compiled once."""

    name: str  # in the store, where equal operators of any model meet
    operator: Operator
    text: str
    shape: Mapping[str, int]  # the usual values of its run-time sizes, at which it is tuned
    uses: float = 0  # its steps, each over its program's rough cost
    rough_cost: float = 0
    winner: Mapping[str, Any] = field(default_factory=dict)  # its `config`, `time_ms` and `evidence`, from the store


def _rough_cost(step: Step, flow: Flow) -> float:
    """Only for ranking: a lookup reads no more of its table than it gives."""

    def nbytes(buffer: Buffer) -> int:
        return flow.usual_size(product(size_of(buffer.dtype), *buffer.actual_shape))

    written = sum(map(nbytes, step.outputs))
    moved = written + sum(min(nbytes(buffer), 4 * step.flops + written) for buffer in step.inputs)
    return step.flops + _FLOPS_PER_BYTE * moved + 1


def _piece_name(operator: Operator, text: str) -> str:
    """From the operator alone, or the same one in another model would be another kernel."""
    reductions = [formula for formula in operator.formulas if formula.reducer]
    is_product = any(products_in(each.body) for each in reductions[-1:])
    kind = "product" if is_product and len(reductions) == 1 else "reduce" if reductions else "map"
    shape = "x".join(str(size) for size in operator.arguments[-1].buffer.shape if size > 1)
    return identifier(f"{kind} {shape[:24]} {digest(text)[:10]}", "op")


class Plan:
    """A model's programs on one target and device."""

    def __init__(
        self,
        options: CompileOptions,
        target: str,
        device: Device,
        grids: Mapping[str, Grid],
        cpu: CpuLevel | None = None,
        dimensions: Dimensions | None = None,
    ) -> None:
        self.options, self.target, self.device = options, TARGETS[target], device
        self.cpu, self.dimensions = cpu, dimensions or Dimensions()
        self.name = f"{target}:{cpu.name}" if cpu else target  # by which it is opened
        self.folder, self.word = self.name.replace(":", "/"), identifier(self.name, "")
        assert self.target.model is not None
        self.support = self.target.model
        self.threads = options.threads if self.target.can("threads") else 1
        self.programs: list[Program] = []
        self.pieces: dict[Operator, Piece] = {}
        self._grids = grids

    @property
    def machine(self) -> Machine:
        machine, arch = machine_of(self.target.language, self.device.limits, self.threads), self.device.arch
        lacks_vnni = "ssse3" in arch.split() and "vnni" not in arch
        return replace(machine, has_dot4=False) if isinstance(machine, Cpu) and lacks_vnni else machine

    @property
    def grows_caches(self) -> bool:
        return self.target.language == "c"

    def add(self, batch: int, flow: Flow, condition: Expr = TRUE) -> None:
        if self.grows_caches and self.dimensions.spare:
            append_in_place(flow, self.dimensions.caches, self.dimensions.spare)
            flow.usual[self.dimensions.spare] = 0
        spare, how = flow.copy(), (self.options.level, self.machine, self._grids)
        steps = steps_of(flow, *how, self.options.is_direct)
        direct = Program(batch, spare, steps_of(spare, *how, is_direct=True)) if flow.screened else None
        self.programs.append(Program(batch, flow, steps, direct, condition))
        self._add_pieces(steps, flow, 1 / sum(_rough_cost(step, flow) for step in steps) if steps else 0)
        self._add_pieces(direct.steps if direct else (), spare, 0)  # they seldom run, so they get no time for tuning

    def _add_pieces(self, steps: Sequence[Step], flow: Flow, share: float) -> None:
        for step in steps:
            if isinstance(operator := step.operator, Operator):
                if operator not in self.pieces:
                    shape = {
                        size.name: flow.usual_size(its) for size, its in zip(operator.sizes, step.sizes, strict=True)
                    }
                    name = _piece_name(operator, text := operator.to_json())
                    self.pieces[operator] = Piece(name, operator, text, shape)
                self.pieces[operator].uses += share
                self.pieces[operator].rough_cost = _rough_cost(step, flow)

    def kernel(self, piece: Piece) -> Kernel:
        """As the farm knows it. A level of quantized data may round either way."""
        nodes = walk(*(formula.body for formula in piece.operator.formulas))
        rounds = self._grids or any(isinstance(node, Op) and node.name == "rint" for node in nodes)
        is_rounded = rounds and piece.operator.arguments[-1].dtype in ("int8", "uint8", "int16", "uint16")
        measure = {"threads": self.threads, **({"atol": 1} if is_rounded else {})}
        ranges = {size.name: [size.least, size.extent - 1] for size in piece.operator.sizes}
        sizes = {"dynamic": ranges, "shapes": [piece.shape]} if ranges else {}
        spec = KernelSpec.model_validate(
            {"name": piece.name, "target": self.target.name, "transforms": False, "measure": measure, **sizes}
        )
        return Kernel(spec, generator=Generator.of(piece.text))

"""A model's steps on one target, and the distinct operators among them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from farm.models.cpus import CpuLevel
from farm.models.dimensions import Dimensions
from farm.models.options import CompileOptions
from farm.records.decision_tree import Box, Sizes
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
from kernelgen.expr.nodes import TRUE, Buffer, Expr, Op, const, sizes_in, walk
from kernelgen.expr.simplify import substitute
from kernelgen.graph.caches import append_in_place
from kernelgen.graph.dims import dim
from kernelgen.graph.flow import Flow
from kernelgen.graph.int8 import Grid
from kernelgen.graph.steps import Step, steps_of
from kernelgen.machine import Cpu, Machine

_FLOPS_PER_BYTE = 4  # that a core does in the time that it takes to move one
_MOST_GROWTH, _LEAST_REACH = 16, 256  # of a checked shape over the usual one, in all; and the least taken as usual


@dataclass(frozen=True)
class Program:
    """A model's steps at one batch size."""

    batch: int
    flow: Flow
    steps: Sequence[Step]
    direct: "Program | None" = None  # for data that does not suit Winograd's method, if it uses that
    condition: Expr = TRUE  # on the symbolic dimensions. A call takes the first programs whose condition it meets


class Part(NamedTuple):
    """A winner for some of an operator's run-time sizes."""

    when: str  # in Python's notation, or empty if it serves them all
    config: Mapping[str, Any]
    checked_at: Sequence[Sizes]


@dataclass
class Piece:
    """One operator, which may serve several steps. It is tuned and compiled once."""

    name: str  # in the store, where equal operators of any model meet
    operator: Operator
    text: str
    shapes: Sequence[Mapping[str, int]]  # the values of its run-time sizes at which it is tuned, the usual ones first
    box: Box  # the part of their ranges in which winners are checked and used
    uses: float = 0  # its steps, each over its program's rough cost
    rough_cost: float = 0
    winner: Mapping[str, Any] = field(default_factory=dict)  # its `config`, `time_ms` and `evidence`, from the store
    parts: Sequence[Part] = ()  # with run-time sizes, the winners of their ranges. The default serves the rest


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
                    name = _piece_name(operator, text := operator.to_json())
                    self.pieces[operator] = Piece(name, operator, text, *self._tuned_sizes(operator, step, flow))
                self.pieces[operator].uses += share
                self.pieces[operator].rough_cost = _rough_cost(step, flow)

    def _tuned_sizes(self, operator: Operator, step: Step, flow: Flow) -> tuple[list[dict[str, int]], Box]:
        """A check takes as long as its shape is large, so the box ends where that would be out of proportion."""
        sizes, shapes = dict(zip(operator.sizes, step.sizes, strict=True)), []
        for point in ({}, *self.dimensions.small):
            values = {size: const(at) for size, at in {**flow.usual, **point}.items()}
            if (shape := {size.name: dim(substitute(its, values)) for size, its in sizes.items()}) not in shapes:
                shapes.append(shape)
        growth = _MOST_GROWTH ** (1 / max(len(sizes_in(*step.sizes)), 1))
        reach = {size: int(growth * max(_LEAST_REACH, *(shape[size.name] for shape in shapes))) for size in sizes}
        return shapes, {size.name: (size.least, min(size.extent - 1, reach[size])) for size in sizes}

    def kernel(self, piece: Piece) -> Kernel:
        """As the farm knows it. A level of quantized data may round either way."""
        nodes = walk(*(formula.body for formula in piece.operator.formulas))
        rounds = self._grids or any(isinstance(node, Op) and node.name == "rint" for node in nodes)
        is_rounded = rounds and piece.operator.arguments[-1].dtype in ("int8", "uint8", "int16", "uint16")
        measure = {"threads": self.threads, **({"atol": 1} if is_rounded else {})}
        ranges = {name: list(ends) for name, ends in piece.box.items()}
        sizes = {"dynamic": ranges, "shapes": piece.shapes} if ranges else {}
        spec = KernelSpec.model_validate(
            {"name": piece.name, "target": self.target.name, "transforms": False, "measure": measure, **sizes}
        )
        return Kernel(spec, generator=Generator.of(piece.text))

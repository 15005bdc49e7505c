"""One target's part of the library: its code, its weights, and the tables that say what to run on which memory."""

import collections
import hashlib
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from farm.models.code import Code, external_code, generated_code
from farm.models.plans import Plan, Program
from farm.records.errors import FarmError
from farm.workers.arrays import Array, as_bytes
from kernelgen.compute.external import External
from kernelgen.compute.operator import Operator
from kernelgen.expr.lengths import product
from kernelgen.expr.nodes import TRUE, Buffer, Expr, const, sizes_in
from kernelgen.expr.simplify import select
from kernelgen.graph.dims import node_of
from kernelgen.graph.memory import aligned, plan_memory
from kernelgen.graph.steps import Step, base_of, screens_of
from kernelgen.ir.tensor_maps import TensorMap

MOST_OPERANDS = 256  # as in plan.h


class Function(NamedTuple):
    """An entry of the C runtime's table of functions."""

    name: str
    module: int
    declaration: str = ""  # of one that the host calls
    call: str = ""
    failure: str = "a kernel failed its check"  # if the call does not give 0


@dataclass(frozen=True)
class Launch:
    """An entry of the C runtime's table of launches."""

    function: int
    operands: list[str]
    grid: tuple[int, int, int]
    block: tuple[int, int, int]
    shared_bytes: int
    maps: tuple[str, ...] = ()
    sized_grid: int = 0


def _tensor_map(described: TensorMap, operand: int) -> str:
    lists = (f"{{ {', '.join(map(str, each))} }}" for each in (described.sizes, described.strides, described.box))
    return f"{{ {operand}, {described.data_type}, {len(described.sizes)}, {described.swizzle}, {', '.join(lists)} }}"


def _scalar(value: int | float) -> str:
    """By its bits, which no compiler can read otherwise."""
    bits = value % 2**64 if isinstance(value, int) else int(np.float32(value).view(np.uint32))
    return f"{{ {'INTEGER' if isinstance(value, int) else 'REAL'}, -1, 0, {{ {bits:#x} /* {value} */ }} }}"


def _host_function(name: str, arguments: tuple[str, ...], code: Code) -> Function:
    """A run-time size lies in 64 bits, whatever the function takes."""
    scalars = {each: "int64_t" if isinstance(value, int) else "float" for each, value in code.scalars.items()}
    kinds = [scalars.get(each, "int32_t" if each in code.sizes else "void *") for each in arguments]
    given = (
        f"a[{at}]" if kind == "void *" else f"*({kind.replace('32', '64')} *)a[{at}]" for at, kind in enumerate(kinds)
    )
    signature, call = (f"{name}({', '.join(each)})" for each in (kinds, given))
    if code.failure:
        return Function(name, 0, f"int {signature}", f"return {call}", code.failure)
    return Function(name, 0, f"void {signature}", f"{call}; return 0")


def _product_weights_bytes(program: Program) -> int:
    """What a run reads of the weights, leaving out the tables in which it only looks rows up."""
    flow = program.flow
    read = {buffer for formula in flow.formulas if formula.reducer == "add" for buffer in formula.body.buffers}
    return sum(buffer.nbytes for buffer in read if base_of(flow, buffer) in flow.constants)


def _first_program(programs: Sequence[Program]) -> Expr:
    """The number of the first one whose condition holds. The last ones have none."""
    number: Expr = const(0)
    for at, program in reversed(list(enumerate(programs))):
        number = select(program.condition, const(at), number)
    return number


class Tables:
    """The tables by which the C runtime runs a model on one target."""

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.codes: dict[Operator | External, Code] = {}
        self.modules: list[Code] = []
        self.functions: list[Function] = []
        self.launches: list[Launch] = []
        self.steps: list[dict[str, Any]] = []
        self.programs: list[dict[str, Any]] = []
        self.direct_programs: list[dict[str, Any]] = []
        self.faults = max((its.flow.fault.messages for its in plan.programs if its.flow.fault), key=len, default=())
        self.weights: dict[bytes, tuple[int, Array]] = {}  # by their digest: their offset, and their bytes
        self.weights_bytes = self.arena_bytes = 0
        self._folders: dict[object, str] = {}
        self._numbers: dict[Function, int] = {}
        self._size_numbers: dict[tuple[str, ...], int] = {}
        self.sizes: list[str] = []  # in C, all that a call works out from its symbolic dimensions
        self._sized(plan.dimensions.text(_first_program(plan.programs)))
        self.programs += map(self._program, plan.programs)
        for program, entry in zip(plan.programs, self.programs, strict=True):
            if program.direct:
                entry["direct"] = len(self.programs) + len(self.direct_programs)
                self.direct_programs.append(self._program(program.direct))

    def _code(self, step: Step) -> Code:
        if (operator := step.operator) not in self.codes:
            try:
                if isinstance(operator, Operator):
                    code = generated_code(self.plan, self.plan.pieces[operator])
                else:
                    path, _ = operator.sources.get(self.plan.target.language or "", (None, None))
                    code = external_code(
                        self.plan, operator, self._folders.setdefault(path, f"custom{len(self._folders)}")
                    )
                if max(len(launch.arguments) for launch in code.launches) > MOST_OPERANDS:
                    raise FarmError(f"takes over {MOST_OPERANDS} tensors")
            except FarmError as error:
                raise FarmError(f"{step.nodes[0] if step.nodes else 'an output'} {error}") from None
            self.codes[operator] = code
            self.modules += [each for each in code.variants if each.text or each.binary]
        return self.codes[operator]

    def _sized(self, *texts: str) -> int:
        """The number of the first of these among the sizes, where they follow one another."""
        if self._size_numbers.setdefault(texts, len(self.sizes)) == len(self.sizes):
            self.sizes += map(self.plan.dimensions.in_c, texts)
        return self._size_numbers[texts]

    def _size(self, value: Expr) -> str:
        return f"{{ SIZE, -1, 0, {{ {self._sized(self.plan.dimensions.text(value))} }} }}"

    def _grid(self, step: Step, code: Code, launch: int) -> int:
        """Its number among the sizes, or 0 if it is fixed. The code has it in terms of the operator's own sizes."""
        if isinstance(step.operator, External):
            grid = list(map(node_of, step.operator.grid))
            return self._sized(*map(self.plan.dimensions.text, grid)) if sizes_in(*grid) else 0
        if not code.grids and not code.when:
            return 0
        texts = code.grids[launch] if code.grids else list(map(str, code.launches[launch].grid))
        if code.when:  # an empty grid is not launched
            texts = [f"({texts[0]}) if {code.when} else 0", *texts[1:]]
        values = {
            size.name: self.plan.dimensions.text(its) for size, its in zip(step.operator.sizes, step.sizes, strict=True)
        }
        return self._sized(*(re.sub(r"\bs\d+", lambda name: f"({values[name[0]]})", text) for text in texts))

    def _weights(self, values: Array) -> int:
        content = as_bytes(values)
        if (key := hashlib.sha256(content.data).digest()) not in self.weights:
            self.weights[key] = self.weights_bytes, content
            self.weights_bytes += aligned(content.size)
        return self.weights[key][0]

    def _program(self, program: Program) -> dict[str, Any]:
        """Adds its steps, and gives its entry."""
        flow, codes = program.flow, list(map(self._code, program.steps))
        scratch = [[flow.buffer("scratch", "uint8", [size]) for size in code.scratch.values()] for code in codes]
        arena = plan_memory(flow, program.steps, scratch)
        ports = [base_of(flow, buffer) for buffer in (*flow.inputs, *flow.outputs)]
        # The caller's memory can stand in only for what is no other input or output as well.
        lent = {buffer: ports.index(buffer) for buffer, count in collections.Counter(ports).items() if count == 1}

        def operand(buffer: Buffer) -> str:
            if (base := base_of(flow, buffer)) in flow.constants:
                return f"{{ WEIGHTS, -1, {buffer.nbytes}, {{ {self._weights(flow.constants[base])} }} }}"
            return f"{{ ARENA, {lent.get(base, -1)}, {buffer.nbytes}, {{ {arena.offsets[base]} }} }}"

        self.arena_bytes = max(self.arena_bytes, arena.nbytes)
        entry = {
            "batch": program.batch,
            "first_step": len(self.steps),
            "steps": len(codes),
            "direct": 0,
            "places": list(map(operand, ports)),
            "arena_bytes": arena.nbytes,
            "tensor_bytes": arena.tensor_bytes,
            "product_weights_bytes": _product_weights_bytes(program),
            "condition": None if program.condition is TRUE else str(program.condition),
        }
        screens = screens_of(flow, program.steps)
        for at, (step, code, own) in enumerate(zip(program.steps, codes, scratch, strict=True)):
            buffers = zip((*code.arguments, *code.scratch), (*step.inputs, *step.outputs, *own), strict=True)
            operands = {name: operand(buffer) for name, buffer in buffers}
            first = len(self.launches)
            for buffer in screens[at]:
                self._add_screen(operand(buffer), self._size(product(*buffer.actual_shape)), flow.screened[buffer])
            operands |= {name: _scalar(each) for name, each in code.scalars.items()}
            self._add_step(step, code, operands | dict(zip(code.sizes, map(self._size, step.sizes), strict=True)))
            self.steps[-1] |= {"first": first, "batch": program.batch, "live_bytes": arena.live_bytes[at]}
        return entry

    def _number(self, function: Function) -> int:
        if self._numbers.setdefault(function, len(self.functions)) == len(self.functions):
            self.functions.append(function)
        return self._numbers[function]

    def _add_screen(self, data: str, count: str, limit: float) -> None:
        """A launch of runtime/screen.c, which fails if the data does not suit Winograd's method."""
        name = f"{self.plan.options.name}_is_unsuited"
        call = f"return {name}(a[0], *(int64_t *)a[1], *(float *)a[2])"
        number = self._number(Function(name, 0, f"int {name}(const float *, int64_t, float)", call))
        self.launches.append(Launch(number, [data, count, _scalar(limit)], (1, 1, 1), (1, 1, 1), 0))

    def _add_step(self, step: Step, code: Code, operands: Mapping[str, str]) -> None:
        is_counted = self.plan.options.profile and step.sized_flops.variables
        piece = self.plan.pieces[step.operator] if isinstance(step.operator, Operator) else None
        winner = dict(piece.winner) if piece else {}
        if piece and piece.parts:
            winner["parts"] = [each._asdict() for each in piece.parts]
        self.steps.append(
            {
                "kernel": code.name,
                "nodes": [node.name for node in step.nodes],
                "ops": [node.op for node in step.nodes],
                "flops": step.flops,
                "sized_flops": self._sized(self.plan.dimensions.text(step.sized_flops)) if is_counted else 0,
                "tuned": winner or None,
            }
        )
        for variant, at, launch in ((its, *each) for its in code.variants for each in enumerate(its.launches)):
            if variant.text or variant.binary:
                function = Function(launch.function, self.modules.index(variant))
            else:
                function = _host_function(launch.function, launch.arguments, code)
            given = [operands[name] for name in launch.arguments]
            maps = tuple(_tensor_map(each, launch.arguments.index(each.tensor)) for each in launch.tensor_maps)
            sized = self._grid(step, variant, at)
            geometry = launch.grid, launch.block, launch.shared_bytes
            self.launches.append(Launch(self._number(function), given, *geometry, maps, sized))

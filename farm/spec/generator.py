"""A spec's `op`: its definition at each shape, and its space of schedules on each device."""

import contextlib
import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, cast

from farm.files.reading import locate, read_text
from farm.records.candidate import Config, Shape, assignments
from farm.records.digest import digest
from farm.records.errors import FarmError
from farm.records.job import Recipe
from farm.records.kernel import Arg
from farm.records.user_function import UserFunction
from farm.search.expression import Expression
from farm.spec.reference import find_reference
from farm.spec.schema import KernelSpec, Spec, suggestion
from farm.targets import TARGETS
from farm.workers import definitions
from farm.workers.building.generated import knobs_of, machine_of
from farm.workers.compare import RTOL
from farm.workers.definitions import OpenShape
from farm.workers.sandbox.forkserver import ForkServer
from farm.workers.sandbox.sandbox import ChildError, Sandbox
from kernelgen.compiler import deep_recursion, source_of
from kernelgen.compute.operator import Operator, size_arguments
from kernelgen.derive.space import DerivedSpace, derive_space
from kernelgen.derive.structure import is_sum_of_products, volume
from kernelgen.errors import ScheduleError
from kernelgen.expr.dtypes import QUARTERS
from kernelgen.generator import generator_version, scheduled
from kernelgen.graph.size_arguments import at_sizes
from kernelgen.library import OPERATORS
from kernelgen.machine import Machine
from kernelgen.printers.sizes import size_text
from kernelgen.sparse.kernel import SparseKernel

MAX_SCHEDULE_BYTES = 1 << 20
DEFINITION_TIMEOUT_S = 60.0


class Generated:
    """The operator at one shape."""

    def __init__(self, spec: KernelSpec, text: str, generator: "Generator") -> None:
        schedule, self._schedule_name = generator.schedule, generator.schedule_name
        self._is_sparse = generator.is_sparse and schedule is None
        self.formulas: Mapping[str, str] = {}  # as in a `Sizing`
        self._spec, self._target, self.text, self._schedule = spec, TARGETS[spec.target], text, schedule
        self._threads = int(spec.measure.threads)
        self._operator = operator = Operator.from_json(text)
        self._spaces: dict[Machine, DerivedSpace] = {}
        self.args = tuple(
            Arg(
                each.buffer.name,
                each.dtype,
                "out" if each.is_output else "in",
                each.buffer.shape,
                range=each.range,
                values=each.values,
            )
            for each in operator.arguments
        )
        products = [volume((*each.axes, *each.reduce_axes)) for each in operator.formulas if is_sum_of_products(each)]
        self.flops = (
            2.0 * sum(products) if len(products) == sum(bool(each.reducer) for each in operator.formulas) else 0.0
        )

    @property
    def rtol(self) -> float | None:
        """The default, where tensor cores may keep fewer bits of a product than its outputs have."""
        formulas = self._operator.formulas
        if self._target.language != "cuda" or not any(each.reducer == "add" for each in formulas):
            return None
        types = {buffer.dtype for each in formulas for buffer in each.body.buffers}
        needed = RTOL["bfloat16"] if types & set(QUARTERS) else RTOL["float16"] * self._operator.allows_tf32
        usual = [RTOL[arg.dtype] for arg in self.args if arg.is_output and arg.dtype in RTOL]
        return max(needed, *usual) if min(usual, default=needed) < needed else None

    def space(self, limits: Mapping[str, int]) -> DerivedSpace:
        if self._schedule is not None:
            return DerivedSpace(
                {name: cast(tuple[int | str], tuple(its)) for name, its in self._spec.params.items()}, ()
            )
        if (machine := machine_of(self._target.language, limits, self._threads)) not in self._spaces:
            with deep_recursion():
                own = SparseKernel.on(self._operator, machine) if self._is_sparse else None
                self._spaces[machine] = own.space() if own else derive_space(self._operator, machine)
        return self._spaces[machine]

    def check_schedule(self, names: Config) -> None:
        """A hand-written one, on a device that is large enough for any."""
        if self._schedule is not None:
            room = {"max_threads": 1024, "shared_bytes": 1 << 20} if self._target.can("launch") else {}
            room |= {"capability": 90} if self._target.language == "cuda" else {}  # which has every step
            limits = {**self._target.default_limits, **room}
            machine = machine_of(self._target.language, limits, self._threads)
            try:
                with deep_recursion():
                    source_of(scheduled(self._operator, machine, knobs_of(names), self._schedule)[1], self._spec.name)
            except ScheduleError as error:
                raise FarmError(f"schedule: {self._schedule_name}: {error} (at {assignments(names)})") from None

    def recipe(self, limits: Mapping[str, int], checks_bounds: bool) -> Recipe:
        language, threads = self._target.language or "", self._threads
        return Recipe(self.text, language, self._schedule, limits, threads, checks_bounds, self._is_sparse)


class GeneratedForRange(Generated):
    """The operator at one shape of a range. Its data and its default are that shape's, and its code is the range's."""

    def __init__(self, spec: KernelSpec, text: str, generator: "Generator", whole: Generated, shape: Shape) -> None:
        super().__init__(spec, text, generator)
        self._whole, operator = whole, whole._operator
        formulas = {
            f"args/{at}/shape/{axis}": size_text(length)
            for at, each in enumerate(operator.arguments)
            for axis, length in enumerate(each.buffer.lengths)
            if length.variables
        }
        for name, size in size_arguments(operator.sizes).items():
            formulas[f"args/{len(self.args)}/value"] = size.name
            self.args += (Arg(name, "int32", value=int(shape[size.name])),)
        self.formulas, self._defaults = formulas, dict[str, DerivedSpace]()

    def space(self, limits: Mapping[str, int]) -> DerivedSpace:
        """It begins with what the rules would choose for this shape alone. A flag that they have no use for is off."""
        if (key := digest(limits)) not in self._defaults:
            whole, own = self._whole.space(limits), super().space(limits).parameters
            ordered, first = {}, dict[str, Any]()
            for name, values in whole.parameters.items():
                wanted = own[name][0] if name in own else False if type(values[0]) is bool else None
                first[name] = wanted if wanted in values else values[0]
                ordered[name] = (first[name], *(each for each in values if each != first[name]))
            is_allowed = all(Expression(text)(first) for text in whole.constraints)
            self._defaults[key] = DerivedSpace(ordered, whole.constraints) if is_allowed else whole
        return self._defaults[key]

    def check_schedule(self, names: Config) -> None:
        self._whole.check_schedule(names)

    def recipe(self, limits: Mapping[str, int], checks_bounds: bool) -> Recipe:
        return self._whole.recipe(limits, checks_bounds)


Define = Callable[[Sequence[OpenShape]], list[str]]  # gives the operator at each shape, as JSON


@dataclass
class Generator:
    """An operator at any shape, from which the tensor compiler writes a kernel's source."""

    definitions: Define
    key: str  # of the definition, the schedule and the compiler
    schedule: str | None = None  # the text of a hand-written one
    schedule_name: str = "its text"  # for messages
    is_sparse: bool = False
    files: Sequence[Path] = ()  # that the definition and the schedule were read from
    _defined: dict[str, str] = field(default_factory=dict)
    _wholes: dict[str, Generated] = field(default_factory=dict)  # the operators with run-time sizes

    @classmethod
    def of(cls, operator: str) -> "Generator":
        """Of one operator, as JSON. Its run-time sizes, if it has any, are the spec's dynamic variables."""

        def define(shape: OpenShape) -> str:
            sizes = {name: value for name, value in shape.items() if isinstance(value, int)}
            with deep_recursion():
                return at_sizes(Operator.from_json(operator), sizes).to_json() if sizes else operator

        return cls(lambda shapes: list(map(define, shapes)), digest(generator_version(), operator, None, None, {}))

    def define(self, shapes: Sequence[OpenShape]) -> None:
        """The shapes of one call share a process."""
        if new := [shape for shape in shapes if digest(shape) not in self._defined]:
            self._defined.update(zip(map(digest, new), self.definitions(new), strict=True))

    def at(self, spec: KernelSpec, shape: Shape) -> Generated:
        if not spec.dynamic:
            self.define([shape])
            return Generated(spec, self._defined[digest(shape)], self)
        self.define([shape, whole := {**shape, **{name: (low, high) for name, (low, high) in spec.dynamic.items()}}])
        if (key := digest(whole)) not in self._wholes:
            self._wholes[key] = Generated(spec, self._defined[key], self)
        return GeneratedForRange(spec, self._defined[digest(shape)], self, self._wholes[key], shape)


def _define_in_sandbox(spec: Spec, function: UserFunction, shapes: Sequence[OpenShape]) -> list[str]:
    with (
        contextlib.closing(ForkServer(["farm.workers.definitions"])) as server,
        contextlib.closing(Sandbox(server)) as sandbox,
    ):
        given = (function.path, function.name, shapes, spec.dtype, spec.options)
        try:
            return sandbox.call(definitions.define_from_file, *given, timeout_s=DEFINITION_TIMEOUT_S + len(shapes))
        except ChildError as error:
            raise FarmError(f"op: {spec.op} {error}") from None


def _allowing_tf32(define: Define, shapes: Sequence[OpenShape]) -> list[str]:
    with deep_recursion():
        return [replace(Operator.from_json(text), allows_tf32=True).to_json() for text in define(shapes)]


def load_generator(spec: Spec, folder: Path) -> Generator:
    """Of a spec file's `op`: a built-in operator, or a function in a file."""
    op, files, schedule = (spec.op or "").strip(), [], None
    define: Define
    if ":" in op or op.endswith(".py"):
        function = find_reference(folder, op, "op")
        define, key, files = functools.partial(_define_in_sandbox, spec, function), function.key, [*function.files]
    elif (key := op.lower().replace("-", "_")) in OPERATORS:

        def define(shapes: Sequence[OpenShape]) -> list[str]:
            return [definitions.define(OPERATORS[key], key, shape, spec.dtype, spec.options, None) for shape in shapes]
    else:
        raise FarmError(f'op: {op!r} is neither built in nor "FILE.py:FUNCTION"; {suggestion(op, OPERATORS)}')
    if spec.schedule:
        files.append(path := locate(folder, spec.schedule))
        try:
            schedule = read_text(path, MAX_SCHEDULE_BYTES)
        except FarmError as error:
            raise FarmError(f"schedule: {error}") from None
    whole = digest(generator_version(), key, spec.dtype, schedule, spec.options, *["tf32"] * spec.tf32)
    define = functools.partial(_allowing_tf32, define) if spec.tf32 else define
    is_sparse = key == "int6_sparse_matmul" and not spec.dynamic  # its own kernel has fixed sizes
    return Generator(define, whole, schedule, spec.schedule or "", is_sparse, files)

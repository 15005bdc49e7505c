"""A spec's `op`: its definition at each shape, and its space of schedules on each device."""

import contextlib
from collections.abc import Mapping, Sequence
from pathlib import Path

from farm.files.reading import locate, read_text
from farm.records.candidate import Config, Shape, assignments
from farm.records.digest import digest
from farm.records.errors import FarmError
from farm.records.job import Recipe
from farm.records.kernel import Arg
from farm.spec.reference import find_reference
from farm.spec.schema import Spec, suggestion
from farm.workers import definitions
from farm.workers.building.generated import machine_of, roomy_machine
from farm.workers.sandbox.forkserver import ForkServer
from farm.workers.sandbox.sandbox import ChildError, Sandbox
from kernelgen.compiler import deep_recursion, source_of
from kernelgen.compute.operator import Operator
from kernelgen.derive.space import DerivedSpace, derive_space
from kernelgen.derive.structure import is_sum_of_products, volume
from kernelgen.errors import ScheduleError
from kernelgen.generator import generator_version, scheduled
from kernelgen.library import OPERATORS
from kernelgen.machine import Machine
from kernelgen.sparse.kernel import SparseKernel

MAX_SCHEDULE_BYTES = 1 << 20
DEFINITION_TIMEOUT_S = 60.0


class Generated:
    """The operator at one shape."""

    def __init__(self, spec: Spec, text: str, schedule: str | None, is_sparse: bool) -> None:
        self._is_sparse = is_sparse and schedule is None
        self._spec, self.text, self._schedule = spec, text, schedule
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

    def space(self, limits: Mapping[str, int]) -> DerivedSpace:
        if self._schedule is not None:
            return DerivedSpace({name: tuple(values) for name, values in self._spec.params.items()}, ())
        if (machine := machine_of(self._spec.target, limits, self._spec.measure.threads)) not in self._spaces:
            with deep_recursion():
                own = SparseKernel.on(self._operator, machine) if self._is_sparse else None
                self._spaces[machine] = own.space() if own else derive_space(self._operator, machine)
        return self._spaces[machine]

    def check_schedule(self, names: Config) -> None:
        """A hand-written one, on a device that is large enough for any."""
        if self._schedule is not None:
            machine = roomy_machine(self._spec.target, self._spec.measure.threads)
            try:
                with deep_recursion():
                    source_of(scheduled(self._operator, machine, names, self._schedule)[1], self._spec.name)
            except ScheduleError as error:
                raise FarmError(f"schedule: {self._spec.schedule}: {error} (at {assignments(names)})") from None

    def recipe(self, limits: Mapping[str, int], checks_bounds: bool) -> Recipe:
        return Recipe(self.text, self._schedule, limits, self._spec.measure.threads, checks_bounds, self._is_sparse)


class Generator:
    def __init__(self, spec: Spec, folder: Path, operator: str | None) -> None:
        """An `operator` that is given, as JSON, stands in for the spec's."""
        assert spec.op is not None
        self._spec, self._op, self._schedule = spec, spec.op.strip(), None
        self._file = find_reference(folder, self._op, "op") if ":" in self._op or self._op.endswith(".py") else None
        if self._file is None and (built_in := self._op.lower().replace("-", "_")) in OPERATORS:
            self._op = built_in
        elif self._file is None and operator is None:
            raise FarmError(
                f'op: {self._op!r} is neither built in nor "FILE.py:FUNCTION"; {suggestion(self._op, OPERATORS)}'
            )
        if spec.schedule:
            try:
                self._schedule = read_text(locate(folder, spec.schedule), MAX_SCHEDULE_BYTES)
            except FarmError as error:
                raise FarmError(f"schedule: {error}") from None
        self.files = [
            *(self._file.files if self._file else ()),
            *([locate(folder, spec.schedule)] if spec.schedule else ()),
        ]
        self._defined: dict[str, str] = {digest({}): operator} if operator else {}
        self.key = digest(
            generator_version(),
            self._file.key if self._file else operator or self._op,
            spec.dtype,
            self._schedule,
            spec.options,
        )

    def define(self, shapes: Sequence[Shape]) -> None:
        """Those of one call share a process."""
        if not (new := [shape for shape in shapes if digest(shape) not in self._defined]):
            return
        if self._file is None:
            texts = [
                definitions.define(OPERATORS[self._op], self._op, shape, self._spec.dtype, self._spec.options, None)
                for shape in new
            ]
        else:
            with contextlib.closing(ForkServer(["farm.workers.definitions"])) as server:
                sandbox, given = (
                    Sandbox(server),
                    (self._file.path, self._file.function, new, self._spec.dtype, self._spec.options),
                )
                try:
                    texts = sandbox.call(
                        definitions.define_from_file, *given, timeout_s=DEFINITION_TIMEOUT_S + len(new)
                    )
                except ChildError as error:
                    raise FarmError(f"op: {self._op} {error}") from None
                finally:
                    sandbox.discard()
        self._defined.update(zip(map(digest, new), texts, strict=True))

    def at(self, shape: Shape) -> Generated:
        self.define([shape])
        return Generated(self._spec, self._defined[digest(shape)], self._schedule, self._op == "int6_sparse_matmul")

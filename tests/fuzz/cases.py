"""One seed's operator, schedule and machine, and the check of it."""

import dataclasses
import random
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from farm.targets import TARGETS
from farm.targets.c.toolchain import native_flag
from farm.workers import host_cpu
from farm.workers.building.generated import machine_of
from kernelgen.compiler import printed, programs
from kernelgen.compute.operator import SIZE_PREFIX, Operator
from kernelgen.ir.verify import verify
from kernelgen.machine import Cpu, Gpu, Machine
from kernelgen.printers.source import Source
from kernelgen.schedule.steps import Schedule, Step, as_text, parse, replay
from tests.fuzz import loading, products, running, sizes, warpgroups
from tests.fuzz.attention import online_schedule, random_attention
from tests.fuzz.operators import random_operator
from tests.fuzz.schedules import derived_schedule, random_schedule

# Before a target's name: cases that are attention, and ones that also have scans, top-k and the rarer functions.
ATTENTION, SCANS = "attention-", "scans-"


@dataclass(frozen=True)
class Case:
    operator: Operator
    machine: Machine
    schedule: Schedule
    compiler: tuple[str, ...] = ()
    is_for_tensor_cores: bool = False
    loaded_as: str | None = None  # a target whose build is run as an export would be
    is_exact: bool = False  # whether its data are whole numbers that no order of summing rounds
    sizes: tuple[Mapping[str, int], ...] = ({},)  # the values of its run-time sizes at which it is checked

    def __str__(self) -> str:
        return "\n".join([*map(str, self.operator.formulas), f"{self.machine} {self.compiler}", as_text(self.schedule)])

    def check(self) -> None:
        """The schedule goes through its text, and the operator through its JSON, as they do to a worker."""
        state = replay(Operator.from_json(self.operator.to_json()), self.machine, parse(as_text(self.schedule)))
        for _, program in programs(state):
            verify(program)
        source = printed(program, "kernel")
        for values in self.sizes:
            self._check_at(sizes.source_at(source, values), sizes.operator_at(self.operator, values), values)

    def _check_at(self, source: Source, operator: Operator, values: Mapping[str, int]) -> None:
        inputs, passed = running.random_inputs(operator), {SIZE_PREFIX + name: each for name, each in values.items()}
        if self.loaded_as:
            found = loading.run(self.loaded_as, source, operator, inputs, passed)
        elif isinstance(self.machine, Gpu):
            found, counts = running.run_cuda(source, operator, inputs, self.machine.capability, passed)
            work = (each.totals.get(kind) for each in counts for kind in ("tensor_work", "warpgroup_work"))
            assert not self.is_for_tensor_cores or any(work), "it ran no mma"
        else:
            found = running.run_c(source, operator, inputs, self.compiler, passed)
        running.require_agreement(operator, inputs, found, self.is_exact)


def _loaded_case(generator: random.Random, target: str, operator: Operator, draw: Callable[..., Schedule]) -> Case:
    limits = dict(TARGETS[target].default_limits)
    if target != "wasm":
        limits |= {"max_threads": generator.choice([64, 256, 1024]), "multiprocessors": generator.choice([2, 40])}
        while not limits["float64"] and any(each.dtype == "float64" for each in operator.arguments):
            operator = random_operator(generator)
    machine = machine_of(TARGETS[target].language, limits, 1)
    checks = [Step("check_bounds", ())] * (generator.random() < 0.3)
    return Case(operator, machine, (*draw(generator, operator, machine), *checks), loaded_as=target)


def _attention_case(generator: random.Random, target: str, seed: int, given: list[Any]) -> Case:
    operator = random_attention(generator, given, has_float64=not target.endswith("metal"))
    return _case_of(generator, target.removeprefix(ATTENTION), seed, operator, online_schedule)


def sized_case_of(target: str, seed: int) -> Case:
    """As `case_of`, for an operator with run-time sizes."""
    generator = random.Random(f"{target} {seed} sized")
    draw = derived_schedule if seed % 2 or target == "tensor" else random_schedule
    if target.startswith(ATTENTION):
        case = _attention_case(generator, target, seed, sizes.random_sizes(generator, (5, 17, 40, 150)))
    elif target == "tensor":
        operator, gpu = sizes.random_product(generator), products.gpu_of(generator.choice([75, 80, 86, 90]))
        case = Case(operator, gpu, draw(generator, operator, gpu), is_for_tensor_cores=True)
    else:
        operator = sizes.random_sized_operator(generator, target.startswith(SCANS))
        case = _case_of(generator, target.removeprefix(SCANS), seed, operator, draw)
    return dataclasses.replace(case, sizes=sizes.random_values(generator, case.operator))


def case_of(target: str, seed: int) -> Case | products.SparseCase:
    """Odd seeds have a derived schedule, and even ones random steps. `tensor` and `sm_90` have only derived ones."""
    generator = random.Random(f"{target} {seed}")
    if target.startswith(ATTENTION):
        return _attention_case(generator, target, seed, [])
    if target == "sm_90":
        operator, gpu = warpgroups.random_warpgroup_product(generator, seed)
        schedule = derived_schedule(generator, operator, gpu)
        assert {"ring", "tensor_copy", "tensorize_warpgroups"} <= {step.action for step in schedule}
        return Case(operator, gpu, schedule, is_for_tensor_cores=True, is_exact=True)
    if target == "tensor" and seed % 5 == 4:
        return products.random_sparse_case(generator)
    if target == "tensor":
        operator = products.random_product(
            generator, gpu := products.gpu_of(generator.choice([75, 80, 86, 89, 90, 120]))
        )
        return Case(operator, gpu, derived_schedule(generator, operator, gpu), is_for_tensor_cores=True)
    operator = random_operator(generator, has_scans=target.startswith(SCANS))
    return _case_of(
        generator, target.removeprefix(SCANS), seed, operator, derived_schedule if seed % 2 else random_schedule
    )


def _case_of(
    generator: random.Random, target: str, seed: int, operator: Operator, draw: Callable[..., Schedule]
) -> Case:
    if target == "cuda":
        gpu = Gpu(generator.choice([75, 80, 86, 90]), generator.choice([2, 108]))
        return Case(operator, gpu, draw(generator, operator, gpu))
    if target in loading.LOADED:
        return _loaded_case(generator, target, operator, draw)
    width = generator.choice([16, 32, 64, 64])
    cpu = Cpu(width, 32 if width == 64 else 16, threads=generator.choice([1, 1, 2, 3]))
    # Each width of vector in its own form where this CPU has that, and otherwise in the portable one.
    has_avx2 = not host_cpu.lacking("x86_64 avx2 fma")
    flags = {16: [], 32: ["-march=haswell"] * has_avx2, 64: [native_flag()]}[width]
    compiler = ("clang" if seed % 10 < 2 else "gcc", *flags)
    return Case(operator, cpu, (*draw(generator, operator, cpu), Step("check_bounds", ())), compiler)

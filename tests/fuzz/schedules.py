"""Random schedules: a random config of the derived space, or random steps of which the illegal ones are dropped."""

import random
from collections.abc import Callable
from typing import Any

from farm.search.expression import Expression
from farm.search.space import Space
from farm.workers.building.generated import knobs_of
from kernelgen.compiler import source_of
from kernelgen.compute.operator import Operator
from kernelgen.derive.space import derive_schedule, derive_space
from kernelgen.errors import ScheduleError
from kernelgen.lower.bounds import infer
from kernelgen.lower.loops import lower
from kernelgen.machine import Gpu, Machine
from kernelgen.passes.pipeline import pipeline_loops
from kernelgen.schedule import loops, parts, steps, storage
from kernelgen.schedule.steps import Recorder, Schedule

_FACTORS = (1, 2, 2, 3, 4, 4, 5, 8, 16)
_MOST_WORK, _MOST_UNROLLED = 3_000_000, 128


def derived_schedule(generator: random.Random, operator: Operator, machine: Machine) -> Schedule:
    derived = derive_space(operator, machine)
    space = Space(derived.parameters, list(map(Expression, derived.constraints)))
    assert space.default == space.listed_default, "the default breaks a constraint"
    config = space.default if generator.random() < 0.15 else space.sample(generator)
    return tuple(derive_schedule(operator, machine, knobs_of(config)).steps)


class _Scheduler:
    def __init__(self, generator: random.Random, operator: Operator, machine: Machine) -> None:
        self.random, self.do = generator, Recorder(operator, machine)
        self.state, self.is_checked = self.do.state, False
        self.threads = generator.choice([2, 3, 8, 16, 32, 32, 48, 64])

    def _is_affordable(self) -> bool:
        work = 0
        for nest in infer(self.state).values():
            total = unrolled = 1
            for level in (*nest.outer, *nest.own):
                total *= level.var.extent
                unrolled *= level.var.extent if level.loop.kind in ("unrolled", "vthread") else level.loop.unroll
                unrolled *= 3 if level.loop.partitioned or level.loop.slots else 1
            work += total * (self.threads if self.state.on_gpu else 1)
            most_bytes = 8000 if nest.outer and self.state.on_gpu else 4 << 20
            if unrolled > _MOST_UNROLLED or nest.buffer.nbytes > most_bytes:
                return False
        return work <= _MOST_WORK

    def attempt(self, action: Callable[..., Any], *arguments: Any) -> Any:
        """None if it is refused, or would make the case slow."""
        before = dict(self.state.stages), list(self.do.steps)
        try:
            result = self.do(action, *arguments)
            if self.is_checked:
                program = lower(self.state)
                if action is loops.pipeline or action is storage.rolling_buffer:
                    pipeline_loops(program)
                if not self._is_affordable():
                    raise ScheduleError("it is too slow")
            return result or True
        except ScheduleError:
            self.state.stages, self.do.steps = before
            return None

    def _loop(self, stage: str) -> str:
        return self.random.choice(self.state[stage].loops).name

    def reshape(self) -> None:
        choose, stage = self.random.choice, self.random.choice(list(self.state.stages))
        names = [loop.name for loop in self.state[stage].loops]
        at, read = self.random.randrange(len(names)), sorted(self.state[stage].formula.body.buffers)
        of_a_stage = (storage.cache_write, storage.compute_inline, storage.layout, storage.layout_reduction)
        moves: list[tuple[Any, ...]] = [
            *[(loops.split, stage, names[at], choose(_FACTORS))] * 4,
            (loops.split, stage, names[at], None, choose(_FACTORS[:6])),
            *[(loops.fuse, stage, *names[at : at + 2])] * 2,
            *[(loops.reorder, stage, *self.random.sample(names, self.random.randint(1, len(names))))] * 2,
            *[(storage.cache_read, buffer.name, stage) for buffer in read[:1]],
            (storage.pack, stage, self.random.randrange(2)),
            (storage.rfactor, stage, names[-1]),
            (storage.rfactor, stage, names[at]),
            (storage.pad_rows, stage, choose([1, 4])),
            *((each, stage) for each in of_a_stage),
        ]
        if self.state[stage].formula.is_ordered:
            moves += [(parts.in_parts, stage, choose(_FACTORS))] * 12
        self.attempt(*choose(moves))

    def place(self, stage: str) -> None:
        """From the consumers backwards."""
        readers = self.state.readers(stage)
        for _ in range(3 if readers and self.random.random() < 0.85 else 0):
            host = self.random.choice(readers)
            where = host.host if host.host and self.random.random() < 0.5 else (host.name, self._loop(host.name))
            if self.attempt(storage.compute_at, stage, *where):
                break
        if self.state.on_gpu:
            self._bind(stage)
        if self.random.random() < 0.4:
            self.attempt(storage.rolling_buffer, stage)

    def _bind(self, stage: str) -> None:
        is_root = self.state[stage].host is None
        if (is_root or self.random.random() < 0.6) and (
            pair := self.attempt(loops.split, stage, self._loop(stage), self.threads)
        ):
            self.attempt(loops.bind, stage, pair[1], "threadIdx.x")
            self.attempt(loops.reduce_by, stage, self.random.choice(["shuffle", "shared"]))
        for axis in ("blockIdx.x", "blockIdx.y", "threadIdx.y") if is_root else ():
            if self.random.random() < 0.6:
                self.attempt(loops.bind, stage, self._loop(stage), axis)
        if not is_root and self.random.random() < 0.2:
            self.attempt(storage.set_scope, stage, "shared")

    def mark(self) -> None:
        choose, stage = self.random.choice, self.random.choice(list(self.state.stages))
        loop, last = self._loop(stage), self.state[stage].loops[-1].name
        hosts = [each.host for each in self.state.stages.values() if each.host] or [(stage, loop)]
        host = choose(hosts)
        count = len(self.state.guests(*host)) + choose([1, 1, 3])
        lags = tuple(sorted(self.random.randrange(3) for _ in range(count)))
        order = tuple(self.random.sample(range(count), count) if self.random.random() < 0.5 else range(count))
        moves: list[tuple[Any, ...]] = [
            *[(loops.vectorize, stage, last)] * 4,
            *[(loops.partition, stage, loop)] * 2,
            *[(loops.pipeline, *host, lags, order, tuple(sorted({lag for lag in lags if self.random.random() < 0.6})))]
            * 3,
            (loops.partition, *host),
            (loops.unroll, stage, loop, choose([None, None, 2])),
            (loops.parallel, stage, loop),
            (loops.bind, stage, loop, "vthread"),
            (loops.bind, *host, "vthread"),
            (steps.fuse_blocks,),
            (steps.lift_attributes,),
        ]
        self.attempt(*choose(moves))
        if len(self.do.steps) % 11 == 0:
            self.attempt(loops.prefetch, stage, loop, next(iter(self.state.arguments)), 100, len(loop) % 2 == 0)


def random_schedule(generator: random.Random, operator: Operator, machine: Machine) -> Schedule:
    while True:
        scheduler = _Scheduler(generator, operator, machine)
        for _ in range(generator.randrange(4 * len(operator.formulas) + 4)):
            scheduler.reshape()
        try:
            infer(scheduler.state)
        except ScheduleError:  # the loops of a scan are out of order
            continue
        scheduler.is_checked = True
        for stage in reversed(list(scheduler.state.stages)):
            scheduler.place(stage)
        for _ in range(generator.randrange(2, 12)):
            scheduler.mark()
        try:
            if isinstance(machine, Gpu) or any(
                loop.slots for its in scheduler.state.stages.values() for loop in its.loops
            ):
                source_of(scheduler.state, "kernel")  # it knows the limits of memory, and the last word on pipelines
            return tuple(scheduler.do.steps)
        except ScheduleError:
            continue

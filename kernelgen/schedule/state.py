"""An operator partway through a schedule."""

import dataclasses
from collections.abc import Callable
from typing import Any

from kernelgen.compute.operator import Operator, unused
from kernelgen.errors import ScheduleError
from kernelgen.expr.nodes import Buffer, Expr, Load
from kernelgen.expr.simplify import replace_loads
from kernelgen.machine import Gpu, Machine
from kernelgen.schedule.stage import Stage


class State:
    """An operator's stages, which schedule steps change in place."""

    def __init__(self, operator: Operator, machine: Machine) -> None:
        self.operator, self.machine, self.on_gpu = operator, machine, isinstance(machine, Gpu)
        self.arguments = {argument.buffer.name: argument.buffer for argument in operator.arguments}
        self.stages = {formula.buffer.name: Stage.of(formula) for formula in operator.formulas}  # producers first
        self.passes: set[str] = set()  # the optional ones that are asked for

    def __getitem__(self, name: str) -> Stage:
        if name not in self.stages:
            what = "is an input, so it has no loops" if name in self.arguments else "is not a stage"
            raise ScheduleError(f"{name!r} {what}; the stages are {', '.join(self.stages)}")
        return self.stages[name]

    def snapshot(self) -> object:
        return tuple(self.stages.values()), frozenset(self.passes)

    def put(self, stage: Stage) -> None:
        self.stages[stage.name] = stage

    def change(self, name: str, **fields: Any) -> None:
        self.put(dataclasses.replace(self[name], **fields))

    def insert(self, stage: Stage, before: str) -> str:
        stages = list(self.stages.values())
        stages.insert(list(self.stages).index(before), stage)
        self.stages = {each.name: each for each in stages}
        return stage.name

    def new_name(self, wanted: str) -> str:
        return unused(wanted, self.stages.keys() | self.arguments.keys())

    def buffer(self, name: str) -> Buffer:
        return self.arguments.get(name) or self[name].formula.buffer

    def readers(self, name: str) -> list[Stage]:
        buffer = self.buffer(name)
        return [stage for stage in self.stages.values() if buffer in stage.formula.body.buffers]

    def guests(self, name: str, loop: str | None = None) -> list[Stage]:
        """The stages that are computed at its loops, or at one of them."""
        return [its for its in self.stages.values() if its.host and its.host[0] == name and loop in (None, its.host[1])]

    def set_body(self, name: str, body: Expr) -> None:
        self.change(name, formula=dataclasses.replace(self[name].formula, body=body))

    def redirect(self, reader: str, buffer: Buffer, change: Callable[[tuple[Expr, ...]], Expr]) -> None:
        """Have a stage compute something else from the indices at which it reads a tensor."""

        def changed(element: Load) -> Expr:
            return change(element.indices) if element.buffer == buffer else element

        self.set_body(reader, replace_loads(self[reader].formula.body, changed))

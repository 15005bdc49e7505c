"""Compiling and running operators with no farm around them."""

import collections

from kernelgen.compiler import passes_for
from kernelgen.compute.tracing import trace
from kernelgen.expr.nodes import TRUE, Op, const, walk
from kernelgen.expr.simplify import substitute
from kernelgen.ir.statements import Call, For, If, Store
from kernelgen.ir.verify import verify
from kernelgen.ir.walk import children, expressions, statements
from kernelgen.lower.loops import lower
from kernelgen.machine import Cpu, Gpu
from kernelgen.printers import c, cuda
from kernelgen.schedule.steps import parse, replay
from tests.fuzz import running

CPU, GPU = Cpu(32, threads=2), Gpu(86)


def run(program, operator):
    """Checks the outputs. Returns the emulator's counts, on a GPU."""
    inputs, counts = running.random_inputs(operator), None
    if isinstance(program.machine, Gpu):
        found, counts = running.run_cuda(cuda.source(program, "kernel"), operator, inputs, program.machine.capability)
    else:
        found = running.run_c(c.source(program, "kernel"), operator, inputs)
    running.require_agreement(operator, inputs, found)
    return counts


class Compiled:
    """A schedule's IR after each pass."""

    def __init__(self, tensors, schedule, machine=CPU):
        self.operator = trace(tensors)
        state = replay(self.operator, machine, parse(schedule))
        self._passes, self.after = passes_for(state), {"lower": lower(state)}
        self.last = self.after["lower"]
        for each in self._passes:
            self.last = self.after[each.__name__] = each(self.last)
            verify(self.last)

    def before(self, name):
        return self.after[list(self.after)[list(self.after).index(name) - 1]]

    def finished(self, program, name):
        """By the passes that come after this one."""
        for each in self._passes[list(self.after).index(name) :]:
            program = each(program)
        return program

    def pass_named(self, name):
        return self._passes[list(self.after).index(name) - 1]

    def text(self):
        return c.source(self.last, "kernel").text

    def run(self):
        return run(self.last, self.operator)

    def run_around(self, name):
        """Runs the code as it is before the pass and after it, and returns the IR of both."""
        before, after = self.before(name), self.after[name]
        assert before != after, f"{name} changed nothing"
        run(self.finished(before, name), self.operator)
        self.run()
        return before.body, after.body


def of_kind(root, kind):
    return [each for each in statements(root) if isinstance(each, kind)]


def calls(root, name):
    return [each for each in of_kind(root, Call) if each.name == name]


def has_conditions(root):
    nodes = walk(*(expr for each in statements(root) for expr in expressions(each)))
    return bool(of_kind(root, If)) or any(isinstance(node, Op) and node.name == "select" for node in nodes)


def stores_run(statement, values=None, counts=None):
    """How often each buffer is stored to, by following the scalar IR's control flow."""
    values, counts = values or {}, collections.Counter() if counts is None else counts
    if isinstance(statement, Store):
        counts[statement.target.buffer.name] += 1
    elif isinstance(statement, For):
        for at in range(*(substitute(end, values).value for end in (statement.start, statement.stop))):
            stores_run(statement.body, values | {statement.var: const(at)}, counts)
    elif isinstance(statement, If):
        stores_run(
            statement.body if substitute(statement.condition, values) is TRUE else statement.otherwise, values, counts
        )
    else:
        for child in children(statement):
            stores_run(child, values, counts)
    return counts

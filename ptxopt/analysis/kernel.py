"""A kernel with its analyses. Transforms keep each access's address, so one analysis serves a whole sequence."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from ptxopt.analysis.addresses import annotate_accesses
from ptxopt.analysis.assumptions import Assumptions
from ptxopt.analysis.blocks import Item, Node, flatten, rebuild, regions
from ptxopt.analysis.demands import Demands, demands_of
from ptxopt.analysis.registers import Registers
from ptxopt.syntax import Function, Module, Variable


@dataclass(frozen=True)
class AnalysedKernel:
    """A PTX kernel as basic blocks, with the analyses that the transforms need."""

    head: Function  # its signature and directives; its body is `items`
    items: tuple[Item, ...]
    assumptions: Assumptions
    register_types: Mapping[str, str | None]  # by name, or by prefix for a range; None where scopes disagree
    demands: Demands

    @classmethod
    def analyse(cls, function: Function, module: Module, assumptions: Assumptions) -> "AnalysedKernel":
        assert function.scope is not None
        module_variables = {item.name: item for item in module.items if isinstance(item, Variable)}
        items = flatten(function.scope)
        declared = [item for item in items if isinstance(item, Variable)]
        types: dict[str, str | None] = {}
        for register in (each for each in declared if each.space == "reg"):
            kind = register.type if register.lanes == 1 else None
            types[register.name] = kind if types.get(register.name, kind) == kind else None
        nodes = [node for item in items if isinstance(item, tuple) for node in item]
        variables = {name: module_variables[name] for node in nodes for name in node.reads if name in module_variables}
        for variable in (each for each in declared if each.space != "reg"):
            # A name that several scopes declare has no one alignment.
            unsure = dataclasses.replace(variable, qualifiers=(variable.space, "align 1", "b8"))
            variables[variable.name] = unsure if variable.name in variables else variable
        annotate_accesses(items, Registers(function, nodes, variables, assumptions))
        return cls(
            dataclasses.replace(function, scope=None), tuple(items), assumptions, types, demands_of(items, module)
        )

    def function(self) -> Function:
        return dataclasses.replace(self.head, scope=rebuild(self.items))

    def register_type(self, name: str) -> str | None:
        found = {self.register_types[key] for key in (name, name.rstrip("0123456789")) if key in self.register_types}
        return found.pop() if len(found) == 1 else None

    def rewritten(self, rewrite: Callable[[list[Node]], Sequence[Node]]) -> "AnalysedKernel":
        """With `rewrite` applied to each run of nodes that may move. Pinned ones are never shown to it."""
        items = [
            tuple(node for pinned, run in regions(item) for node in (run if pinned else rewrite(run)))
            if isinstance(item, tuple)
            else item
            for item in self.items
        ]
        return dataclasses.replace(self, items=tuple(items))

    def differs_from(self, other: "AnalysedKernel") -> bool:
        return self.head != other.head or self.items != other.items

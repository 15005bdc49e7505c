"""Cache operators on global loads and stores."""

import dataclasses

from ptxopt.analysis.blocks import Node
from ptxopt.analysis.kernel import AnalysedKernel
from ptxopt.features import CACHE_OPERATORS
from ptxopt.syntax import Instruction


def _hinted(node: Node, opcode: str, operator: str) -> Node:
    instruction = node.statement
    if not (
        isinstance(instruction, Instruction) and instruction.opcode == opcode and "global" in instruction.modifiers
    ):
        return node
    # An operator that is there may be what makes another block's writes visible, so it is never replaced.
    # The others are what ptxas refuses beside an operator.
    for word in instruction.modifiers:
        if word in CACHE_OPERATORS or word.startswith(("L1::", "L2::evict")) or (word, operator) == ("nc", "cv"):
            return node
    at = instruction.modifiers.index("global") + 1
    modifiers = (*instruction.modifiers[:at], operator, *instruction.modifiers[at:])
    hinted = Instruction(opcode, modifiers, instruction.operands, instruction.guard, instruction.line)
    return dataclasses.replace(node, statement=hinted)


def hint(opcode: str, operator: str, kernel: AnalysedKernel) -> AnalysedKernel:
    if not kernel.demands.has_caches:
        return kernel
    return kernel.rewritten(lambda run: [_hinted(node, opcode, operator) if node.access else node for node in run])

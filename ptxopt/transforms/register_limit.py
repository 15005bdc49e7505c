"""A register budget."""

import dataclasses
import math

from ptxopt.analysis.kernel import AnalysedKernel
from ptxopt.occupancy import most_threads
from ptxopt.syntax import Directive


def limit_registers(count: str, kernel: AnalysedKernel) -> AnalysedKernel:
    """ptxas may use all of a budget, and accepts one that then leaves the block too large to launch."""
    head, demands = kernel.head, kernel.demands
    if demands.fixed_registers or int(count) < demands.fewest_registers:
        return kernel
    declared = head.directive("reqntid") or head.directive("maxntid")
    threads = kernel.assumptions.threads or (math.prod(declared.numbers) if declared and declared.text else 1)
    if threads > most_threads(int(count)) or head.directive("maxnreg") == Directive("maxnreg", count):
        return kernel
    others = tuple(directive for directive in head.directives if directive.name != "maxnreg")
    return dataclasses.replace(
        kernel, head=dataclasses.replace(head, directives=(*others, Directive("maxnreg", count)))
    )

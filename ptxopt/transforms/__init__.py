"""The transforms. Each is a function from an analysed kernel to another, and none changes what it computes."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence

from ptxopt.actions import GROUPS, TRANSFORMS
from ptxopt.analysis.assumptions import Assumptions
from ptxopt.analysis.kernel import AnalysedKernel
from ptxopt.syntax import Function, Module
from ptxopt.transforms import cache_hints, prefetch, register_limit, reorder, vectors


def _family(
    group: str, transform: Callable[[str, AnalysedKernel], AnalysedKernel]
) -> Iterator[tuple[str, Callable[[AnalysedKernel], AnalysedKernel]]]:
    """A group's transforms differ in the last part of their names."""
    return ((name, functools.partial(transform, name.rpartition("_")[2])) for name in GROUPS[group])


_BY_NAME: Mapping[str, Callable[[AnalysedKernel], AnalysedKernel]] = {
    "vec_ld": vectors.merge_loads,
    "vec_st": vectors.merge_stores,
    "split_ld": vectors.split_loads,
    **dict(_family("load hint", functools.partial(cache_hints.hint, "ld"))),
    **dict(_family("store hint", functools.partial(cache_hints.hint, "st"))),
    **dict(_family("budget", register_limit.limit_registers)),
    **dict(_family("reorder", reorder.schedule)),
    **dict(_family("prefetch", prefetch.add_prefetches)),
}


def _transformed(name: str, kernel: AnalysedKernel) -> AnalysedKernel:
    return kernel if kernel.demands.waits_for_blocks else _BY_NAME[name](kernel)


def apply(
    module: Module, sequence: Sequence[str], assumptions: Assumptions, entry: str | None = None
) -> tuple[Module, list[str]]:
    """Transform every kernel, or only `entry`. Also returns the transforms that changed none of them."""
    items, idle = list(module.items), dict.fromkeys(sequence)
    for at, item in enumerate(items if sequence else ()):
        if isinstance(item, Function) and item.is_kernel and item.scope and entry in (None, item.name):
            kernel = AnalysedKernel.analyse(item, module, assumptions)
            for name in sequence:
                before, kernel = kernel, _transformed(name, kernel)
                if kernel.differs_from(before):
                    idle.pop(name, None)
            items[at] = kernel.function()
    return dataclasses.replace(module, items=tuple(items)), list(idle)


def applicable(module: Module, entry: str, assumptions: Assumptions) -> tuple[str, ...]:
    """The transforms that would change this kernel."""
    kernel = AnalysedKernel.analyse(module.kernels[entry], module, assumptions)
    return tuple(name for name in TRANSFORMS if _transformed(name, kernel).differs_from(kernel))

"""Reads the machine code of the float16 GEMM at 4096³ for sm_90, beside Triton's. It needs no GPU."""

import collections
import re
import subprocess
from collections.abc import Mapping
from typing import Any

from benchmarks.measuring import new_folder
from benchmarks.report import benchmark, targets
from farm.records.candidate import assignments
from farm.targets.cuda import toolkit
from farm.targets.cuda.sass import disassemble
from kernelgen import library
from kernelgen.compiler import source_of
from kernelgen.compute.tracing import trace
from kernelgen.derive.space import derive_schedule, derive_space
from tests.corpus.triton_matmuls import Matmul
from tests.fuzz.products import gpu_of
from tests.fuzz.running import ptx_of

SIDE = 4096
# Beside the default: two warpgroups that alternate, one alone, and the most sums that registers hold.
_OTHERS: list[dict[str, Any]] = [
    {"ALTERNATE": True, "GROUP_ROWS": 128, "COLUMNS": 128},
    {"WARPGROUPS": 1, "GROUP_ROWS": 64, "COLUMNS": 128, "CLUSTER": "none"},
    {"GROUP_ROWS": 128, "COLUMNS": 128},
]
_TRITONS = [("pointers", False), ("host descriptors", False), ("device descriptors", True)]


def innermost_loop(cubin: bytes, opcode: str) -> collections.Counter[str]:
    """The instructions of the shortest loop that has this one, or none."""
    (code,) = disassemble(cubin).values()
    loops = [code[each.loop_start : at + 1] for at, each in enumerate(code) if each.loop_start is not None]
    counted = [collections.Counter(each.opcode for each in loop) for loop in loops]
    return min((each for each in counted if each[opcode]), key=collections.Counter.total, default=collections.Counter())


def _assembled(ptx: bytes) -> tuple[bytes, str]:
    """The cubin, and what ptxas says."""
    (path := new_folder() / "kernel.ptx").write_bytes(ptx)
    command = [str(toolkit.tool("ptxas")), "-v", "-O3", "-arch=sm_90a", str(path), "-o", f"{path}.cubin"]
    log = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    return path.with_name("kernel.ptx.cubin").read_bytes(), log


def _per_product(cubin: bytes, warps: int) -> tuple[float, float]:
    """For each HGMMA: the instructions of its loop, and those with a producer warp's loop shared among its readers."""
    products, copies = innermost_loop(cubin, "HGMMA"), innermost_loop(cubin, "UTMALDG")
    producer = 0 if copies["HGMMA"] else copies.total()
    return products.total() / products["HGMMA"], (products.total() + producer / warps) / products["HGMMA"]


def _compare(config: Mapping[str, Any]) -> None:
    source = source_of(
        derive_schedule(trace(library.matmul(SIDE, SIDE, SIDE, "float16")), gpu_of(90), config).state, "gemm"
    )
    cubin, log = _assembled(ptx_of(source, 90))
    products, copies = innermost_loop(cubin, "HGMMA"), innermost_loop(cubin, "UTMALDG")
    print(assignments(config), *re.findall(r"Used (\d+ registers)", log), sep="\n  ")
    print(f"  the consumers' loop: {dict(products.most_common())}\n  the producer's: {dict(copies.most_common())}")
    targets.at_least("  the fewer of HGMMA and UTMALDG in those", min(products["HGMMA"], copies["UTMALDG"]), 1)
    targets.at_most("  spilled bytes", sum(map(int, re.findall(r"(\d+) bytes spill", log))), 0)
    targets.at_most("  warnings of serialised wgmma", log.count("serialized"), 0)
    groups = 1 if config["ALTERNATE"] else config["WARPGROUPS"]
    tile, theirs = (groups * config["GROUP_ROWS"], config["COLUMNS"], config["DEPTH"]), []
    for style, is_specialised in _TRITONS:
        warps, stages = 4 if is_specialised else 4 * groups, min(config["STAGES"], 4)
        if not is_specialised or groups == 2:
            product = Matmul(
                style, ("float16", "float32"), (SIDE, SIDE, SIDE), tile, warps, stages, False, is_specialised
            )
            theirs.append(_per_product(product.compiled().asm["cubin"], 4 * groups))
            print(f"  Triton, {style}{', specialised' * is_specialised}: {theirs[-1][0]:.2f} and {theirs[-1][1]:.2f}")
    for at, (what, ours) in enumerate(zip(("", ", with the producer's"), _per_product(cubin, 4 * groups), strict=True)):
        targets.at_most(f"  instructions for each HGMMA{what}", ours, round(min(each[at] for each in theirs), 4))


@benchmark
def main() -> None:
    """The default config and three others. Each target is the best of Triton's kernels with the same tile."""
    space = derive_space(trace(library.matmul(SIDE, SIDE, SIDE, "float16")), gpu_of(90))
    default = {name: values[0] for name, values in space.parameters.items()}
    for changes in ({}, *_OTHERS):
        _compare(default | changes)

"""A time from the emulator's counts and ptxas's resources. docs/emulator.md says how far to trust it."""

import math
from collections import defaultdict
from collections.abc import Mapping

from ptxopt.emulator.architectures import Architecture
from ptxopt.emulator.program import Counts

_UNITS = ("fp32", "fp64", "special", "other", "memory", "shuffle", "tensor")
_LAUNCH_MS = 0.002
_L2_BYTES_A_CYCLE, _SHARED_BYTES_A_CYCLE = 40, 128  # for one multiprocessor
# What one warp waits, on average, when it has a few independent instructions and loads to choose from.
_CYCLES = {"instruction": 2, "first load": 400, "load": 60, "shared": 4, "barrier": 30}
_OVERLAP = 3  # the limits combine as a p-norm: the largest rules, but none is hidden completely


def estimate_ms(
    architecture: Architecture,
    counts: Counts,
    threads: int,
    resources: Mapping[str, int],
    dynamic_shared_bytes: int,
    footprint_bytes: int,
    cold: bool = False,
    with_launch: bool = True,
) -> float:
    """`footprint_bytes` is the size of all arguments: the most that must come from memory."""
    total: Mapping[str, int] = defaultdict(int, counts.totals)
    blocks, warps = counts.blocks, counts.blocks * math.ceil(threads / 32)
    issued = sum(total[f"{unit}_instructions"] for unit in _UNITS)
    # ptxas says how much spill code there is, not how often it runs: take it to be as hot as the rest.
    spill_code = (resources["spill_store_bytes"] + resources["spill_load_bytes"]) / 4
    spills = spill_code * max(warps, issued / max(counts.code_size, 1))
    moved_bytes = 32 * (total["block_sectors"] + total["store_sectors"] + total["atomic_sectors"])
    moved_bytes += total["bulk_load_bytes"] + total["bulk_store_bytes"]
    sectors = total["load_sectors"] + total["store_sectors"] + total["atomic_sectors"]
    warpgroup_cycles = total["warpgroup_work"] / (architecture.warpgroup_lanes or architecture.tensor_lanes)
    pipes = (
        (issued + spills) / 4,
        32 * total["fp32_instructions"] / architecture.fp32_lanes,
        32 * total["fp64_instructions"] / architecture.fp64_lanes,
        total["tensor_work"] / architecture.tensor_lanes + warpgroup_cycles,
        total["other_instructions"] / 2,
        2 * total["special_instructions"],
        total["shared_wavefronts"] + total["shuffle_instructions"] + max(total["lines"], sectors / 4)
        + total["local_requests"] + spills + total["bulk_shared_bytes"] / _SHARED_BYTES_A_CYCLE,
        moved_bytes / _L2_BYTES_A_CYCLE,
    )  # fmt: skip
    busiest_share = math.ceil(blocks / architecture.multiprocessors) / blocks
    in_l2 = not cold and footprint_bytes <= architecture.l2_mebibytes << 20
    memory = 0 if in_l2 else min(moved_bytes, footprint_bytes) / architecture.gigabytes_per_s * architecture.gigahertz

    shared_bytes = resources["shared_bytes"] + dynamic_shared_bytes
    resident = architecture.resident_blocks(threads, resources["registers"], shared_bytes)
    waits = _CYCLES["instruction"] * (issued + spills) + _CYCLES["load"] * total["load_requests"]
    waits += _CYCLES["shared"] * (total["shared_wavefronts"] + total["local_requests"] + spills)
    meetings = total["barriers"] + total["mbarrier_phases"]
    one_warp = waits / warps + _CYCLES["barrier"] * meetings / blocks + _CYCLES["first load"]
    latency = one_warp * math.ceil(blocks / (resident * architecture.multiprocessors))

    cycles = sum(limit**_OVERLAP for limit in (max(pipes) * busiest_share, memory, latency)) ** (1 / _OVERLAP)
    return float(cycles / architecture.gigahertz / 1e6 + _LAUNCH_MS * with_launch)

"""Reads the machine code of exported GEMMs at 4096³ and of the INT6 kernels. It needs no GPU, and times nothing."""

import collections
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import farm
from benchmarks.measuring import new_folder
from benchmarks.ptx.foreign_products import TritonProduct, compile_with_triton
from benchmarks.report import benchmark, targets
from farm.db import queries
from farm.db.database import Database
from farm.db.location import Location
from farm.export.exporting import export
from farm.records.candidate import assignments
from farm.results.answers import Question
from farm.targets.cuda.sass import Instruction, disassemble
from tests.support.specs import write_toml

SIDE = 4096


def main_loop(cubin: bytes, opcode: str) -> collections.Counter[str]:
    """The instructions of the shortest loop that reads global memory and has the most of this one."""
    (code,) = disassemble(cubin).values()
    loops = [code[each.loop_start : at + 1] for at, each in enumerate(code) if each.loop_start is not None]

    def merit(loop: Sequence[Instruction]) -> tuple[bool, int, int]:
        opcodes = [each.opcode for each in loop]  # the loop that drains a pipeline is shorter, but fetches nothing
        return "LDG" in opcodes or "LDGSTS" in opcodes, opcodes.count(opcode), -len(loop)

    return collections.Counter(each.opcode for each in max(loops, key=merit))


def _exported(capability: int, trials: int, side: int, **keys: Any) -> tuple[dict[str, Any], bytes, dict[str, int]]:
    """The winner on the emulator: its manifest, its cubin, and what the emulator counted."""
    db, out, shape = new_folder() / "farm.db", new_folder(), dict.fromkeys("MNK", side)
    spec = write_toml(db.with_name("spec.toml"), name="gemm", target="cuda", shapes=[shape], **keys)
    farm.tune(spec, trials=trials, seed=0, device=f"emulator:sm_{capability}", db=db)
    manifest = export(db, Question("gemm"), out, True, print)
    with Database(Location.parse(db), writable=False) as database:
        (row,) = queries.tasks_with_winners(database)
    print(f"sm_{capability} {keys['dtype']}: {assignments(manifest['config'])} {' '.join(manifest['transforms'])}")
    return manifest, (out / "kernel.cubin").read_bytes(), row["conditions"]["counts"]


def _spills(manifest: dict[str, Any]) -> int:
    return int(manifest["resources"]["spill_store_bytes"] + manifest["resources"]["spill_load_bytes"])


def _half(capability: int, trials: int, triton: Path | None) -> None:
    manifest, cubin, counts = _exported(capability, trials, SIDE, op="matmul", dtype="float16")
    config, loop = manifest["config"], main_loop(cubin, "HMMA")
    print(f"  {manifest['resources']['registers']} registers; main loop: {dict(loop.most_common())}")
    targets.at_least(
        "  the fewest of HMMA, LDSM and LDGSTS in it", min(loop[each] for each in ("HMMA", "LDSM", "LDGSTS")), 1
    )
    targets.at_most("  spilled bytes", _spills(manifest), 0)
    targets.at_most("  bank conflicts in the whole kernel", counts.get("bank_conflicts", 0), 0)
    tile = (config["ROW_WARPS"] * config["WARP_ROWS"], config["COLUMN_WARPS"] * config["WARP_COLUMNS"], config["DEPTH"])
    wanted = 2 * SIDE**2 * (SIDE // tile[0] + SIDE // tile[1] + 1)
    targets.at_least(
        "  share of global sectors used", wanted / 32 / (counts["load_sectors"] + counts["store_sectors"]), 1
    )
    if triton:
        warps = config["ROW_WARPS"] * config["COLUMN_WARPS"]
        product = TritonProduct(capability, ("float16", "float16"), (SIDE, SIDE, SIDE), tile, warps, config["STAGES"])
        theirs = main_loop(compile_with_triton(triton, [product])[0]["cubin"], "HMMA")
        print(f"  Triton's main loop: {dict(theirs.most_common())}")
        targets.at_most(
            "  instructions for each HMMA", loop.total() / loop["HMMA"], round(theirs.total() / theirs["HMMA"], 4)
        )


@benchmark
def main(triton: Path | None = None, trials: int = 8) -> None:
    """--triton is a Python that has Triton. --trials are on the emulator, for each kernel."""
    for capability in (80, 86):
        _half(capability, trials, triton)
    loop = main_loop(_exported(86, trials, SIDE, op="matmul", dtype="float32")[1], "FFMA")
    targets.at_least("  share of FFMA in the main loop", loop["FFMA"] / loop.total(), 0.8)
    for variant, pattern, activations in (("two_pass_int8", "2:4", [-128, 127]), ("two_pass_int4", "4:8", [-8, 7])):
        keys = {"options": {"pattern": pattern, "activations": activations}, "constraints": [f'VARIANT == "{variant}"']}
        manifest, cubin, _ = _exported(86, trials, 1024, op="int6_sparse_matmul", dtype="int8", **keys)
        (code,) = disassemble(cubin).values()
        print(f"  {dict(collections.Counter(each.name for each in code if each.opcode == 'IMMA'))}")
        targets.at_least("  IMMA.SP", sum(each.name.startswith("IMMA.SP") for each in code), 1)
        targets.at_most("  registers", manifest["resources"]["registers"], 127)
        targets.at_most("  spilled bytes", _spills(manifest), 0)

"""The mbarriers of a ring of tiles, and the statements by which a thread walks round it.

Each slot has two. `full` completes a phase when the slot's tiles have arrived, and `empty` when every warp that reads
them is done, in all blocks that share them. A wait names the parity of the phase that must have completed. The phase
before the first counts as complete, which lets the producer fill each slot once before anything is released.
"""

from dataclasses import dataclass

from kernelgen.expr.conditions import below, equal
from kernelgen.expr.division import mod
from kernelgen.expr.dtypes import INDEX
from kernelgen.expr.nodes import Buffer, Expr, Load, Var, const, load
from kernelgen.expr.simplify import cast, make, select
from kernelgen.ir.statements import WARP, Call, Stmt, Store, loop_over, seq, when
from kernelgen.lower.tensor_copies import address

FULL, EMPTY, TURN = range(3)  # the kinds of mbarrier; the last says which of two warpgroups may take from the ring
_POSITION = Buffer("ring.position", "int32", (3,), "local")
SLOT, PHASE, HELD = (load(_POSITION, [at]) for at in range(3))  # the last is a slot that is yet to be released


def _word(value: int) -> Expr:
    return const(value, "int32")


@dataclass(frozen=True)
class Ring:
    """A ring of `slots` tiles, whose loads `blocks` blocks of a cluster share."""

    slots: int
    blocks: int
    thread: Var  # within its warpgroup

    @property
    def buffers(self) -> tuple[Buffer, Buffer]:
        return Buffer("ring.barriers", "uint64", (3, max(2, self.slots)), "shared"), _POSITION

    def barrier(self, kind: int, at: Expr) -> Expr:
        return address(load(self.buffers[0], [kind, cast(at, INDEX)]))

    def initialize(self, kind: int, count: int, arrivals: int) -> Stmt:
        at = Var("ring:slot", count)
        return loop_over(at, Call("initialize_mbarrier", (self.barrier(kind, at), const(arrivals))), "unrolled")

    def start(self, phase: int) -> Stmt:
        return seq([Store(SLOT, _word(0)), Store(PHASE, _word(phase)), Store(HELD, _word(0))])

    def wait(self, kind: int) -> Stmt:
        return Call("await_mbarrier", (self.barrier(kind, SLOT), PHASE))

    def advance(self) -> Stmt:
        is_last = make("eq", SLOT, _word(self.slots - 1))
        phase = Store(PHASE, select(is_last, make("xor", PHASE, _word(1)), PHASE))
        return seq([phase, Store(SLOT, select(is_last, _word(0), make("add", SLOT, _word(1))))])

    def skip(self, count: Expr) -> Stmt:
        reached = make("add", SLOT, cast(count, "int32"))
        laps = make("add", PHASE, make("quotient", reached, _word(self.slots)))
        phase = Store(PHASE, make("remainder", laps, _word(2)))
        return seq([phase, Store(SLOT, make("remainder", reached, _word(self.slots)))])

    def signal(self, kind: int, at: Expr) -> Stmt:
        """One arrival for the whole warp."""
        return when(equal(mod(self.thread, WARP), 0), Call("arrive", (self.barrier(kind, at),)))

    def release(self, slot: Load) -> Stmt:
        if self.blocks == 1:
            return self.signal(EMPTY, slot)
        lane = mod(self.thread, WARP)
        return when(below(lane, self.blocks), Call("arrive_in_block", (self.barrier(EMPTY, slot), lane)))

"""The instructions on mbarrier objects."""

from ptxopt.emulator.operation import Operation, handles

_QUALIFIERS = ("shared", "shared::cta", "shared::cluster", "cta", "cluster", "release", "acquire")
_OPTIONS = {"relaxed": "RELAXED", "arrive_drop": "DROPS", "noComplete": "CANNOT_COMPLETE"}


def _at(op: Operation, index: int) -> str:
    """The first arguments of the runtime's functions."""
    op.symbols.use_asynchrony()
    op.ignore(_QUALIFIERS)
    return f"t, {op.line}, {op.address(op.operands[index])}"


@handles("mbarrier")
def _mbarrier(op: Operation) -> str:
    if op.take("init"):
        op.expect(2)
        return f"emu_mbarrier_set({_at(op, 0)}, 1, {op.integer(1, 'u32')});"
    if op.take("inval"):
        op.expect(1)
        return f"emu_mbarrier_set({_at(op, 0)}, 0, 0);"
    if op.take("pending_count"):
        op.expect(2)
        return op.result(op.integer(1), "u32")
    if op.take("test_wait", "try_wait"):
        op.expect(3, 4)  # the fourth is a time limit
        op.take("relaxed")
        test = f"emu_mbarrier_test({_at(op, 1)}, {op.integer(2)}, {bool(op.take('parity')):d})"
        return op.result(test, "pred")
    options = " | ".join(["0", *(name for word, name in _OPTIONS.items() if word in op.modifiers)])
    arrives, counted = op.take("arrive", "arrive_drop"), op.take("expect_tx", "complete_tx")
    op.ignore(_OPTIONS)
    op.expect(*((2, 3) if arrives else (2,) if counted else ()))
    given = op.integer(-1, "u32") if op.operands[2:] or not arrives else "1"
    counts = {None: f"{given}, 0, 0", "expect_tx": f"{bool(arrives):d}, {given}, 0", "complete_tx": f"0, 0, {given}"}
    call = f"emu_mbarrier_arrive({_at(op, int(bool(arrives)))}, {counts[counted]}, {options})"
    return op.result(call) if arrives else f"{call};"


@handles("cp.async.mbarrier")
def _track_copies(op: Operation) -> str:
    op.expect(1)
    op.require("arrive")
    return f"emu_mbarrier_track_copies({_at(op, 0)}, {bool(op.take('noinc')):d});"

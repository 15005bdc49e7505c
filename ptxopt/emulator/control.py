"""Branches, calls, barriers, and the instructions in which a warp's lanes meet."""

from ptxopt.emulator.errors import UnsupportedError
from ptxopt.emulator.operation import Operation, handles
from ptxopt.emulator.symbols import items
from ptxopt.syntax import Group, Name, Operand

_SHUFFLES = ("up", "down", "bfly", "idx")
# Lanes meet only at the same kind of instruction. The shuffles' kinds are their places in _SHUFFLES.
_SYNC, _VOTE, _MATCH, _REDUCE = range(4, 8)
_ELECT = 13  # after the runtime's own
_EACH_LANE = "for (int lane = 0; lane < 32; lane++) if (present >> lane & 1)"


@handles("bra")
def _branch(op: Operation) -> str:
    op.expect(1)
    op.take("uni")
    return op.symbols.jump(str(op.operands[0]), op.line)


@handles("brx")
def _branch_by_table(op: Operation) -> str:
    op.expect(2)
    op.ignore(("idx", "uni"))
    labels = op.symbols.branch_targets(str(op.operands[1]))
    cases = " ".join(f"case {index}: {op.symbols.jump(label, op.line)}" for index, label in enumerate(labels))
    failure = f'emu_fail(t, {op.line}, "the branch index is out of bounds");'
    return f"switch ({op.integer(0, 'u32')}) {{ {cases} }} {failure}"


@handles("ret", "exit", "trap", "nanosleep")
def _leave(op: Operation) -> str:
    op.take("uni")
    trap = f"emu_trap(t, {op.line});"
    sleep = f"emu_yield(t, {op.line});"
    return {"ret": "goto leave;", "exit": "emu_exit(t);", "trap": trap, "nanosleep": sleep}[op.opcode]


@handles("call")
def _call(op: Operation) -> str:
    op.take("uni")
    rest: list[Operand] = list(op.operands)
    results = items(rest.pop(0)) if isinstance(rest[0], Group) else ()
    callee = rest.pop(0)
    arguments = items(rest.pop(0)) if rest and isinstance(rest[0], Group) else ()
    if not isinstance(callee, Name):
        raise UnsupportedError(f"a call of {callee}")
    # A .param goes as its address, and a register as its value.
    ins, outs = (", ".join([*(op.bits(each, "b64") for each in group), "0"]) for group in (arguments, results))
    returned = [op.assign(each, f"out[{at}]") for at, each in enumerate(results) if op.symbols.is_register(each)]
    call = op.symbols.call(callee.text, op.line, indirect=bool(rest))
    return f"u64 in[] = {{{ins}}}, out[] = {{{outs}}}; {call} {' '.join(returned)}"


def _exchange(op: Operation, kind: int, value: str) -> str:
    op.require("sync")
    mask = op.integer(-1, "b32")
    return f"u32 present; const u64 *all = emu_exchange(t, {op.line}, {kind}, {mask}, {value}, &present);"


@handles("bar", "barrier")
def _barrier(op: Operation) -> str:
    if op.take("warp"):
        return _exchange(op, _SYNC, "0")
    if op.take("cluster"):
        op.ignore(("aligned", "release", "acquire"))
        if op.require("arrive", "wait") == "wait":
            return f"emu_cluster_wait(t, {op.line});"
        return f"emu_cluster_arrive(t, {op.line}, {not op.take('relaxed'):d});"
    op.take("cta")
    aligned, kind = op.take("aligned") or op.opcode == "bar", op.require("sync", "arrive", "red")
    first, last = (1, len(op.operands) - 1) if kind == "red" else (0, len(op.operands))
    count = op.integer(first + 1, "u32") if last - first > 1 else "0"
    predicate = op.bits(op.operands[-1], "pred") if kind == "red" else "0"
    options = f"{int(kind != 'arrive')}, {int(bool(aligned))}, {predicate}"
    call = f"emu_barrier(t, {op.line}, {op.integer(first, 'u32')}, {count}, {options})"
    if kind != "red":
        return f"{call};"
    answers = {"popc": "met & 0xffff", "or": "(met & 0xffff) != 0", "and": "(met & 0xffff) == met >> 16"}
    return f"u32 met = {call}; {op.result(answers[op.require(*answers)])}"


@handles("shfl")
def _shuffle(op: Operation) -> str:
    op.require("sync")
    op.expect(5)
    mode, sources = _SHUFFLES.index(op.require(*_SHUFFLES)), ", ".join(op.integer(at) for at in range(1, 5))
    results = map(op.assign, items(op.operands[0]), ("(u32)got", "got >> 32"))
    return f"u64 got = emu_shuffle(t, {op.line}, {mode}, {sources}); {' '.join(results)}"


@handles("vote")
def _vote(op: Operation) -> str:
    op.expect(3)
    answers = {"ballot": "yes", "all": "yes == present", "any": "yes != 0", "uni": "!yes || yes == present"}
    exchange = _exchange(op, _VOTE, op.bits(op.operands[1], "pred"))
    return f"{exchange} u32 yes = 0; {_EACH_LANE} yes |= all[lane] << lane; {op.result(answers[op.require(*answers)])}"


@handles("match")
def _match(op: Operation) -> str:
    op.expect(3)
    tally = f"u32 same = 0; {_EACH_LANE} same |= (u32)(all[lane] == all[t->lane]) << lane;"
    answers = ["same"] if op.require("any", "all") == "any" else ["same == present ? same : 0", "same == present"]
    results = " ".join(map(op.assign, items(op.operands[0]), answers))
    return f"{_exchange(op, _MATCH, op.integer(1))} {tally} {results}"


@handles("redux", floats=False)
def _reduce(op: Operation) -> str:
    op.expect(3)
    joins = {
        "add": "a + b",
        "and": "a & b",
        "or": "a | b",
        "xor": "a ^ b",
        "min": "a < b ? a : b",
        "max": "a > b ? a : b",
    }
    fold = f"if (lane != t->lane) {{ s64 b = all[lane]; a = {joins[op.require(*joins)]}; }}"
    return f"{_exchange(op, _REDUCE, op.integer(1))} s64 a = all[t->lane]; {_EACH_LANE} {fold} {op.result('a')}"


@handles("redux", floats=True)
def _reduce_floats(op: Operation) -> str:
    op.expect(3)
    options = f"{op.require('min', 'max') == 'max':d}, {bool(op.take('NaN')):d}"
    value = f"{'__builtin_fabs' if op.take('abs') else ''}(F32(all[lane]))"
    fold = f"a = lane == __builtin_ctz(present) ? {value} : emu_min_max(a, {value}, {options});"
    exchange = _exchange(op, _REDUCE, op.bits(op.operands[1], "f32"))
    return f"{exchange} double a = 0; {_EACH_LANE} {fold} {op.result('BITS32(a)')}"


@handles("elect")
def _elect(op: Operation) -> str:
    op.expect(2)
    results = map(op.assign, items(op.operands[0]), ("__builtin_ctz(present)", "t->lane == __builtin_ctz(present)"))
    return f"{_exchange(op, _ELECT, '0')} {' '.join(results)}"


@handles("activemask")
def _active_mask(op: Operation) -> str:
    return op.result(f"emu_active_mask(t, {op.line})")

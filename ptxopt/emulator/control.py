"""Branches, calls, barriers, and the instructions in which a warp's lanes meet."""

from ptxopt.emulator.errors import UnsupportedError
from ptxopt.emulator.step import Step, handles, items
from ptxopt.syntax import Group, Name, Operand

_SHUFFLES = ("up", "down", "bfly", "idx")
# Lanes meet only at the same kind of instruction. The shuffles' kinds are their places in _SHUFFLES.
_SYNC, _VOTE, _MATCH, _REDUCE = range(4, 8)
_EACH_LANE = "for (int lane = 0; lane < 32; lane++) if (present >> lane & 1)"


@handles("bra")
def _branch(step: Step) -> str:
    step.expect(1)
    step.take("uni")
    return step.function.jump(str(step.operands[0]), step.line)


@handles("brx")
def _branch_by_table(step: Step) -> str:
    step.expect(2)
    step.ignore(("idx", "uni"))
    labels = step.function.branch_targets(str(step.operands[1]))
    cases = " ".join(f"case {index}: {step.function.jump(label, step.line)}" for index, label in enumerate(labels))
    failure = f'emu_fail(t, {step.line}, "the branch index is out of bounds");'
    return f"switch ({step.integer(0, 'u32')}) {{ {cases} }} {failure}"


@handles("ret", "exit", "trap", "nanosleep")
def _leave(step: Step) -> str:
    step.take("uni")
    trap = f'emu_fail(t, {step.line}, "it executed trap");'
    sleep = f"emu_yield(t, {step.line});"
    return {"ret": "goto leave;", "exit": "emu_exit(t);", "trap": trap, "nanosleep": sleep}[step.opcode]


@handles("call")
def _call(step: Step) -> str:
    step.take("uni")
    rest: list[Operand] = list(step.operands)
    results = items(rest.pop(0)) if isinstance(rest[0], Group) else ()
    callee = rest.pop(0)
    arguments = items(rest.pop(0)) if rest and isinstance(rest[0], Group) else ()
    if not isinstance(callee, Name):
        raise UnsupportedError(f"a call of {callee}")
    # A .param goes as its address, and a register as its value.
    ins, outs = (", ".join([*(step.bits(each, "b64") for each in group), "0"]) for group in (arguments, results))
    returned = [step.assign(each, f"out[{at}]") for at, each in enumerate(results) if step.function.is_register(each)]
    call = step.function.call(callee.text, step.line, indirect=bool(rest))
    return f"u64 in[] = {{{ins}}}, out[] = {{{outs}}}; {call} {' '.join(returned)}"


def _exchange(step: Step, kind: int, value: str) -> str:
    step.require("sync")
    mask = step.integer(-1, "b32")
    return f"u32 present; const u64 *all = emu_exchange(t, {step.line}, {kind}, {mask}, {value}, &present);"


@handles("bar", "barrier")
def _barrier(step: Step) -> str:
    if step.take("warp"):
        return _exchange(step, _SYNC, "0")
    step.take("cta")
    aligned, kind = step.take("aligned") or step.opcode == "bar", step.require("sync", "arrive", "red")
    first, last = (1, len(step.operands) - 1) if kind == "red" else (0, len(step.operands))
    count = step.integer(first + 1, "u32") if last - first > 1 else "0"
    predicate = step.bits(step.operands[-1], "pred") if kind == "red" else "0"
    options = f"{int(kind != 'arrive')}, {int(bool(aligned))}, {predicate}"
    call = f"emu_barrier(t, {step.line}, {step.integer(first, 'u32')}, {count}, {options})"
    if kind != "red":
        return f"{call};"
    answers = {"popc": "met & 0xffff", "or": "(met & 0xffff) != 0", "and": "(met & 0xffff) == met >> 16"}
    return f"u32 met = {call}; {step.result(answers[step.require(*answers)])}"


@handles("shfl")
def _shuffle(step: Step) -> str:
    step.require("sync")
    step.expect(5)
    mode, sources = _SHUFFLES.index(step.require(*_SHUFFLES)), ", ".join(step.integer(at) for at in range(1, 5))
    results = map(step.assign, items(step.operands[0]), ("(u32)got", "got >> 32"))
    return f"u64 got = emu_shuffle(t, {step.line}, {mode}, {sources}); {' '.join(results)}"


@handles("vote")
def _vote(step: Step) -> str:
    step.expect(3)
    answers = {"ballot": "yes", "all": "yes == present", "any": "yes != 0", "uni": "!yes || yes == present"}
    exchange = _exchange(step, _VOTE, step.bits(step.operands[1], "pred"))
    return (
        f"{exchange} u32 yes = 0; {_EACH_LANE} yes |= all[lane] << lane; {step.result(answers[step.require(*answers)])}"
    )


@handles("match")
def _match(step: Step) -> str:
    step.expect(3)
    tally = f"u32 same = 0; {_EACH_LANE} same |= (u32)(all[lane] == all[t->lane]) << lane;"
    answers = ["same"] if step.require("any", "all") == "any" else ["same == present ? same : 0", "same == present"]
    results = " ".join(map(step.assign, items(step.operands[0]), answers))
    return f"{_exchange(step, _MATCH, step.integer(1))} {tally} {results}"


@handles("redux", floats=False)
def _reduce(step: Step) -> str:
    step.expect(3)
    joins = {
        "add": "a + b",
        "and": "a & b",
        "or": "a | b",
        "xor": "a ^ b",
        "min": "a < b ? a : b",
        "max": "a > b ? a : b",
    }
    fold = f"if (lane != t->lane) {{ s64 b = all[lane]; a = {joins[step.require(*joins)]}; }}"
    return f"{_exchange(step, _REDUCE, step.integer(1))} s64 a = all[t->lane]; {_EACH_LANE} {fold} {step.result('a')}"


@handles("activemask")
def _active_mask(step: Step) -> str:
    return step.result(f"emu_active_mask(t, {step.line})")

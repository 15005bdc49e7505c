"""Translates a kernel, and the functions that it can call, to C."""

import collections
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from ptxopt.emulator import accesses, control, floats, integers, matrices  # noqa: F401  (they register instructions)
from ptxopt.emulator.errors import UnsupportedError
from ptxopt.emulator.layout import Globals, SharedLayout, aligned, offsets
from ptxopt.emulator.step import FLOATS, Step, items
from ptxopt.syntax import TYPE_BITS, Directive, Function, Instruction, Label, Module, Name, Operand, Scope, Variable

_SPECIAL = {
    **{
        f"%{name}.{axis}": f"t->{name}[{at}]"
        for name in ("tid", "ntid", "ctaid", "nctaid")
        for at, axis in enumerate("xyz")
    },
    "%laneid": "t->lane",
    "%warpid": "t->warp",
    "WARP_SZ": "32",
    "%nwarpid": "64",
    "%smid": "0",
    "%nsmid": "1",
    "%gridid": "0",
    "%clock": "(u32)t->clock",
    "%clock64": "t->clock",
    "%globaltimer": "(t->clock * 32)",
    "%dynamic_smem_size": "t->dynamic_shared",
    "%total_smem_size": "t->total_shared",
    "%lanemask_eq": "(1u << t->lane)",
    "%lanemask_lt": "((1u << t->lane) - 1)",
    "%lanemask_le": "((2u << t->lane) - 1)",
    "%lanemask_gt": "(~1u << t->lane)",
    "%lanemask_ge": "(~0u << t->lane)",
}
_LIBRARY = {
    "vprintf": "",  # a kernel's output is discarded, as it is on a GPU during tuning
    "__assertfail": "emu_assert_failed(t, {line}, emu_load(t, &(site_t){{{line}, 0, PARAMETER, 8}}, in[0]));",
}
_COMPONENTS = {letter: index for letters in ("xyzw", "rgba") for index, letter in enumerate(letters)}
_SPECIAL_FUNCTIONS = ("sin", "cos", "ex2", "lg2", "tanh", "rcp", "rsqrt", "sqrt", "div", "rem")
_FOLDED = ("mov", "cvta", "ld.param", "st.param", "ld.const")  # ptxas makes these operands of other instructions
_UNSET = 0xFFDEADFFFFDEADFF  # what a register holds at first; NaN as any float


def unit_of(instruction: Instruction) -> str:
    """Which part of a multiprocessor an instruction keeps busy."""
    opcode, last = instruction.opcode, instruction.modifiers[-1] if instruction.modifiers else ""
    if instruction.mnemonic.startswith(_FOLDED):
        return "folded"
    if opcode == "mma" or instruction.mnemonic.startswith("wmma.mma"):
        return "tensor"
    if opcode in ("ld", "ldu", "st", "atom", "red", "prefetch", "cp", "ldmatrix", "stmatrix", "wmma", "shfl"):
        return "shuffle" if opcode == "shfl" else "memory"
    if opcode in _SPECIAL_FUNCTIONS or (opcode == "cvt" and not set(FLOATS).isdisjoint(instruction.modifiers)):
        return "special"
    return "fp64" if last == "f64" else "fp32" if last in FLOATS else "other"


@dataclass
class Translation:
    text: str = ""
    sites: list[str] = field(default_factory=list)
    basic_blocks: list[collections.Counter[str]] = field(default_factory=list)  # instructions, by `unit_of`
    shared: SharedLayout = field(default_factory=SharedLayout)
    called: dict[str, None] = field(default_factory=dict)


@dataclass
class _Names:
    """What one scope declares."""

    number: int
    variables: dict[str, Variable] = field(default_factory=dict)
    places: dict[str, str] = field(default_factory=dict)  # as C, for those that are in memory
    labels: dict[str, Directive | None] = field(default_factory=dict)  # with the table that one stands for


class FunctionTranslator:
    def __init__(self, function: Function, module: Module, module_globals: Globals, whole: Translation) -> None:
        self._function, self._globals, self._whole = function, module_globals, whole
        self._defined = {item.name for item in module.items if isinstance(item, Function) and item.scope}
        self._scopes = [_Names(0, {item.name: item for item in module.items if isinstance(item, Variable)})]
        self._scope_count = self._frame_bytes = 0
        self._frame_alignment = 16
        self._registers: dict[tuple[int, str], str] = {}
        self._labels: dict[tuple[int, str], str] = {}
        self._passed: set[str] = set()
        self._lines: list[str | int] = []  # a number stands for the start of that basic block
        self._used_bytes: int | None = None  # of the next load
        self.last_space = ""

    def translate(self) -> str:
        function = self._function
        assert function.scope is not None
        self._scopes.append(signature := _Names(-1))
        before, after = [], []
        for at, (parameter, offset) in enumerate(
            zip(function.parameters, offsets(function.parameters)[0], strict=True)
        ):
            if function.is_kernel:
                signature.variables[parameter.name] = parameter
                signature.places[parameter.name] = f"(WINDOW(PARAMETER) + {offset})"
                continue
            self._declare(parameter)
            copy = f"emu_copy_local(t, {self.value(parameter.name)}, in[{at}], {parameter.nbytes});"
            before.append(self.assignment(parameter.name, f"in[{at}]") if parameter.space == "reg" else copy)
        for at, result in enumerate(function.returns):
            self._declare(result)
            own = self.value(result.name)
            after.append(
                f"out[{at}] = {own};"
                if result.space == "reg"
                else f"emu_copy_local(t, out[{at}], {own}, {result.nbytes});"
            )
        self._begin_block()
        self._scope(function.scope)
        line = next((each.line for each in function.scope.statements() if isinstance(each, Instruction)), 0)
        blocks = self._whole.basic_blocks
        body = [f"ENTER({each}, {blocks[each].total()});" if isinstance(each, int) else each for each in self._lines]
        return "\n".join(
            [
                f"static void {c_function(function.name, self._globals)}(thread_t *t, u64 *in, u64 *out) {{",
                f"u64 stack = t->stack, frame = emu_push(t, {line}, {self._frame_bytes}, {self._frame_alignment});",
                *self._registers_declared(),
                *before,
                *body,
                "leave:;",
                *after,
                "t->stack = stack;\n}",
            ]
        )

    def _registers_declared(self) -> list[str]:
        return [f"u64 {name} = {_UNSET % 2 ** int(name.partition('_')[2])}ull;" for name in self._registers.values()]

    def _declare(self, variable: Variable) -> None:
        names = self._scopes[-1]
        names.variables[variable.name if variable.count is None else f"{variable.name}<>"] = variable
        if variable.space in ("local", "param"):
            self._frame_alignment = max(self._frame_alignment, variable.alignment)
            start = aligned(self._frame_bytes, variable.alignment)
            names.places[variable.name] = f"(WINDOW(LOCAL) + frame + {start})"
            self._frame_bytes = start + variable.nbytes

    def _begin_block(self) -> None:
        self._lines.append(len(self._whole.basic_blocks))
        self._whole.basic_blocks.append(collections.Counter())

    def _scope(self, scope: Scope) -> None:
        self._scope_count += 1
        self._scopes.append(names := _Names(self._scope_count))
        for statement, following in zip(scope.body, (*scope.body[1:], None), strict=False):
            if isinstance(statement, Label):
                is_table = isinstance(following, Directive) and following.name == "branchtargets"
                names.labels[statement.name] = following if is_table and isinstance(following, Directive) else None
        for statement in scope.body:
            match statement:
                case Instruction():
                    self._instruction(statement)
                case Variable():
                    self._declare(statement)
                case Label():
                    self._passed.add(label := self._label(statement.name))
                    self._lines.append(f"{label}:;")
                    self._begin_block()
                case Directive() if statement.used_bytes:
                    self._used_bytes = statement.used_bytes
                case Scope():
                    self._scope(statement)
        self._scopes.pop()

    def _instruction(self, instruction: Instruction) -> None:
        try:
            step = Step(instruction, self)
            guard = f"if ({step.bits(instruction.guard, 'pred')}) " if instruction.guard else ""
            self._lines.append(f"{guard}{{ {step.translate()} }}")
        except (UnsupportedError, IndexError, ValueError) as error:
            what = error if isinstance(error, UnsupportedError) else "this form of it"
            raise UnsupportedError(f"PTX line {instruction.line}: `{instruction}`: the emulator lacks {what}") from None
        self._whole.basic_blocks[-1][unit_of(instruction)] += 1
        # A block's instructions are counted as it is entered, so one also ends where the clock is read.
        if instruction.opcode in ("bra", "brx", "ret", "exit", "call") or "t->clock" in str(self._lines[-1]):
            self._begin_block()

    def _find(self, name: str) -> tuple[_Names, Variable] | None:
        for names in reversed(self._scopes):
            if variable := names.variables.get(name):
                return names, variable
            # In `%r12` the range may be %r<20> or %r1<5>.
            for cut in range(len(name.rstrip("0123456789")), len(name)):
                variable, index = names.variables.get(f"{name[:cut]}<>"), name[cut:]
                if variable and str(int(index)) == index and int(index) < (variable.count or 0):
                    return names, variable
        return None

    def _register(self, name: str) -> str | None:
        """Its C variable, whose name ends in its width."""
        base, _, component = name.partition(".")
        if not (found := self._find(base)) or found[1].space != "reg":
            return None
        names, variable = found
        if (component in _COMPONENTS) != (variable.lanes > 1) or (bits := TYPE_BITS.get(variable.type or "", 128)) > 64:
            raise UnsupportedError(f"this use of the register {name}")
        key = (names.number, f"{base}.{_COMPONENTS.get(component, '')}")
        return self._registers.setdefault(key, f"r{len(self._registers)}_{bits}")

    def _label(self, name: str) -> str:
        for names in reversed(self._scopes):
            if name in names.labels:
                return self._labels.setdefault((names.number, name), f"label{len(self._labels)}")
        raise UnsupportedError(f"a definition of the label {name}")

    # What follows is for the instructions' handlers.

    def is_register(self, operand: Operand) -> bool:
        return isinstance(operand, Name) and self._register(operand.text) is not None

    def is_predicate(self, operand: Operand) -> bool:
        return isinstance(operand, Name) and (self._register(operand.text) or "").endswith("_1")

    def components(self, operand: Operand) -> Sequence[Operand]:
        """The parts of a vector, whether it is in braces or is a vector register."""
        found = self._find(operand.text) if isinstance(operand, Name) else None
        if found and found[1].space == "reg" and found[1].lanes > 1:
            return [Name(f"{operand}.{letter}") for letter in "xyzw"[: found[1].lanes]]
        return items(operand)

    def value(self, name: str) -> str:
        """A register's contents, or a variable's or a function's address, as a `u64`."""
        if register := self._register(name):
            return register
        if found := self._find(name):
            names, variable = found
            if variable.space == "shared":
                return f"(u64){self._whole.shared.place(variable)}"
            if name in names.places:
                return names.places[name]
            if name in self._globals.addresses:
                return f"{self._globals.addresses[name]}ull"
        elif name in self._defined:
            self._whole.called[name] = None
            return f"{self._globals.function_addresses[name]}ull"
        elif name in _SPECIAL:
            return f"(u64){_SPECIAL[name]}"
        raise UnsupportedError(name)

    def window_of(self, name: str) -> str:
        """What to add to a name's `value` to make it a generic address."""
        found = self._find(name)
        return {"shared": " + WINDOW(SHARED)", "const": " + WINDOW(CONSTANT)"}.get(found[1].space if found else "", "")

    def assignment(self, name: str, bits: str) -> str:
        if not (register := self._register(name)):
            raise UnsupportedError(f"a register named {name}")
        width = register.partition("_")[2]
        return f"{register} = ({bits}) & 1;" if width == "1" else f"{register} = (u{width})({bits});"

    def site(
        self, line: int, space: str, nbytes: int, order: str, strength: str = "WEAK", is_narrow: bool = False
    ) -> str:
        index, self.last_space = len(self._whole.sites), space
        everything, used, self._used_bytes = 2**nbytes - 1, self._used_bytes, None
        unused = everything & ~used if used and used & everything else 0
        self._whole.sites.append(
            f"{{{line}, {index}, {space}, {nbytes}, {order}, {unused}, {strength}, {is_narrow:d}}}"
        )
        return f"sites + {index}"

    def jump(self, name: str, line: int) -> str:
        # A loop may be waiting for another thread, which must then get its turn.
        label = self._label(name)
        return f"MAY_SPIN({line}); goto {label};" if label in self._passed else f"goto {label};"

    def branch_targets(self, name: str) -> list[str]:
        for names in reversed(self._scopes):
            if table := names.labels.get(name):
                return [label.strip() for label in table.text.rstrip(";").split(",")]
        raise UnsupportedError(f"a table of branch targets named {name}")

    def call(self, name: str, line: int, indirect: bool) -> str:
        if indirect:
            self._whole.called |= dict.fromkeys(sorted(self._globals.pointed_at & self._defined))
            return f"call_indirect(t, {line}, {self.value(name)}, in, out);"
        if name in self._defined:
            self._whole.called[name] = None
            return f"{c_function(name, self._globals)}(t, in, out);"
        if name not in _LIBRARY:
            raise UnsupportedError(f"the external function {name}")
        return _LIBRARY[name].format(line=line)


def c_function(name: str, module_globals: Globals) -> str:
    return f"function{module_globals.function_addresses[name]:x}"


def translate(module: Module, kernel: Function, module_globals: Globals) -> Translation:
    """The C defines `void entry(thread_t *)`."""
    functions: Mapping[str, Function] = {f.name: f for f in module.items if isinstance(f, Function) and f.scope}
    whole = Translation(called={kernel.name: None})
    bodies: dict[str, str] = {}
    while waiting := [name for name in whole.called if name not in bodies]:
        bodies |= {
            name: FunctionTranslator(functions[name], module, module_globals, whole).translate() for name in waiting
        }
    names = {name: c_function(name, module_globals) for name in bodies}
    cases = (
        f"case {module_globals.function_addresses[name]}ull: {own}(t, in, out); return;" for name, own in names.items()
    )
    whole.text = "\n".join(
        [
            '#include "emulator.h"',
            f"#define DYNAMIC_SHARED {whole.shared.dynamic_start}",
            f"static const site_t sites[] = {{{', '.join([*whole.sites, '{0}'])}}};",
            *(f"static void {own}(thread_t *, u64 *, u64 *);" for own in names.values()),
            "static void call_indirect(thread_t *t, u32 line, u64 address, u64 *in, u64 *out) {",
            f"switch (address) {{ {' '.join(cases)} }}",
            'emu_fail(t, line, "it calls an address that is no function");\n}',
            *bodies.values(),
            f"void entry(thread_t *t) {{ {names[kernel.name]}(t, 0, 0); }}",
        ]
    )
    return whole

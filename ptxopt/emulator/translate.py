"""Translates a kernel, and the functions that it can call, to C."""

import collections
from collections.abc import Mapping

# Importing these adds their handlers.
from ptxopt.emulator import accesses, bulk, control, floats, integers, matrices, mbarriers, video  # noqa: F401
from ptxopt.emulator.errors import UnsupportedError
from ptxopt.emulator.layout import Globals, aligned, offsets
from ptxopt.emulator.operation import FLOATS, Operation
from ptxopt.emulator.symbols import ScopeNames, SymbolTable, Translation, c_function
from ptxopt.emulator.warpgroups import tagged_registers
from ptxopt.syntax import Directive, Function, Instruction, Label, Module, Scope, Variable

_SPECIAL_FUNCTIONS = ("sin", "cos", "ex2", "lg2", "tanh", "rcp", "rsqrt", "sqrt", "div", "rem")
_FOLDED = ("mov", "cvta", "ld.param", "st.param", "ld.const")  # ptxas makes these operands of other instructions
_UNSET = 0xFFDEADFFFFDEADFF  # what a register holds at first; NaN as any float


def unit_of(instruction: Instruction) -> str:
    """Which part of a multiprocessor an instruction keeps busy."""
    opcode, last = instruction.opcode, instruction.modifiers[-1] if instruction.modifiers else ""
    if instruction.mnemonic.startswith(_FOLDED):
        return "folded"
    if opcode == "mma" or instruction.mnemonic.startswith(("wmma.mma", "wgmma.mma")):
        return "tensor"
    if opcode in (
        "ld",
        "ldu",
        "st",
        "atom",
        "red",
        "prefetch",
        "cp",
        "ldmatrix",
        "stmatrix",
        "wmma",
        "mbarrier",
        "shfl",
    ):
        return "shuffle" if opcode == "shfl" else "memory"
    if opcode in _SPECIAL_FUNCTIONS or (opcode == "cvt" and not set(FLOATS).isdisjoint(instruction.modifiers)):
        return "special"
    return "fp64" if last == "f64" else "fp32" if last in FLOATS else "other"


def _unset(register: str) -> str:
    return f"{_UNSET % 2 ** int(register.partition('_')[2])}ull"


class FunctionTranslator(SymbolTable):
    """Translates one function's body to C, and fills the symbol table on the way."""

    def __init__(self, function: Function, module: Module, module_globals: Globals, whole: Translation) -> None:
        super().__init__(module, module_globals, whole)
        self._function, self._frame_alignment = function, 16
        self._scope_count = self._frame_bytes = 0
        self._tagged_names = tagged_registers(function)
        self._lines: list[str | int] = []  # a number stands for the start of that basic block

    def translate(self) -> str:
        function = self._function
        assert function.scope is not None
        self._scopes.append(signature := ScopeNames(-1))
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
        plain = (name for name in self._registers.values() if name not in self._tagged)
        tagged = [f"u64 tagged[] = {{{', '.join(map(_unset, self._tagged))}}};"] if self._tagged else []
        return [*(f"u64 {name} = {_unset(name)};" for name in plain), *tagged]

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
        self._scopes.append(names := ScopeNames(self._scope_count))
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
        guard, self._line = "", instruction.line
        try:
            op = Operation(instruction, self)
            guard = f"if ({op.bits(instruction.guard, 'pred')}) " if instruction.guard else ""
            code = op.translate()
        except (UnsupportedError, LookupError, ValueError) as error:
            what = error if isinstance(error, UnsupportedError) else "this form of it"
            code = f"emu_lack({len(self._whole.lacking)});"
            self._whole.lacking.append(f"PTX line {instruction.line}: `{instruction}`: the emulator lacks {what}")
        self._lines.append(f"{guard}{{ {code} }}")
        self._whole.basic_blocks[-1][unit_of(instruction)] += 1
        # A block's instructions are counted as it is entered, so one also ends where the clock is read.
        if instruction.opcode in ("bra", "brx", "ret", "exit", "call") or "t->clock" in str(self._lines[-1]):
            self._begin_block()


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

"""What the names in a PTX function stand for in C: registers, variables, labels and callees."""

import collections
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

from ptxopt.emulator.errors import UnsupportedError
from ptxopt.emulator.layout import Globals, SharedLayout
from ptxopt.syntax import TYPE_BITS, Directive, Function, Group, Module, Name, Operand, Variable

_SPECIAL = {
    **{
        f"%{name}.{axis}": f"t->{name}[{at}]"
        for name in ("tid", "ntid", "ctaid", "nctaid")
        for at, axis in enumerate("xyz")
    },
    **{
        f"%{name}.{axis}": f"t->place->{name}[{at}]"
        for name in ("clusterid", "nclusterid", "cluster_ctaid", "cluster_nctaid")
        for at, axis in enumerate("xyz")
    },
    **{f"%{name}": f"t->place->{name}" for name in ("cluster_ctarank", "cluster_nctarank", "is_explicit_cluster")},
    "%envreg1": "(emu_grid_workspace(t) >> 32)",
    "%envreg2": "(u32)emu_grid_workspace(t)",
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


def items(operand: Operand) -> Sequence[Operand]:
    return operand.items if isinstance(operand, Group) else (operand,)


@dataclass
class Translation:
    """The C text of a kernel and its callees, with their memory accesses and basic blocks."""

    text: str = ""
    sites: list[str] = field(default_factory=list)
    basic_blocks: list[collections.Counter[str]] = field(default_factory=list)  # instructions, by `unit_of`
    shared: SharedLayout = field(default_factory=SharedLayout)
    called: dict[str, None] = field(default_factory=dict)
    lacking: list[str] = field(default_factory=list)  # the error for each instruction that has no translation
    is_asynchronous: bool = False  # whether it has mbarriers, bulk copies or wgmma


@dataclass
class ScopeNames:
    """What one scope declares."""

    number: int
    variables: dict[str, Variable] = field(default_factory=dict)
    places: dict[str, str] = field(default_factory=dict)  # as C, for those that are in memory
    labels: dict[str, Directive | None] = field(default_factory=dict)  # with the table that one stands for


class SymbolTable:
    """Resolves names for the instructions' handlers, in the scopes that are open at the current instruction."""

    def __init__(self, module: Module, module_globals: Globals, whole: Translation) -> None:
        self._globals, self._whole = module_globals, whole
        self._defined = {item.name for item in module.items if isinstance(item, Function) and item.scope}
        self._scopes = [ScopeNames(0, {item.name: item for item in module.items if isinstance(item, Variable)})]
        self._registers: dict[tuple[int, str], str] = {}
        self._labels: dict[tuple[int, str], str] = {}
        self._passed: set[str] = set()
        self._used_bytes: int | None = None  # of the next load
        self._tagged_names: Collection[str] = ()  # of the registers that can be in use by a wgmma
        self._tagged: dict[str, int] = {}  # each one's place in the C array of them, by its C variable
        self._line = 0
        self.last_space = ""

    def _find(self, name: str) -> tuple[ScopeNames, Variable] | None:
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
        register = self._registers.setdefault(key, f"r{len(self._registers)}_{bits}")
        if bits in (16, 32) and name in self._tagged_names:
            self._tagged.setdefault(register, len(self._tagged))
        return register

    def tagged_place(self, name: str) -> int:
        return self._tagged[self._register(name) or name]

    def tagged_cells(self, operands: Sequence[Operand]) -> list[str] | None:
        """Their places as C, if all are tagged registers."""
        if not all(str(each) in self._tagged_names and self._register(str(each)) in self._tagged for each in operands):
            return None
        return [f"tagged[{self.tagged_place(str(each))}]" for each in operands]

    def use_asynchrony(self) -> None:
        self._whole.is_asynchronous = self._whole.shared.is_exact = True

    def _label(self, name: str) -> str:
        for names in reversed(self._scopes):
            if name in names.labels:
                return self._labels.setdefault((names.number, name), f"label{len(self._labels)}")
        raise UnsupportedError(f"a definition of the label {name}")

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
            if register in self._tagged:
                return f"emu_read_tagged(t, {self._line}, tagged[{self._tagged[register]}])"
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
        elif name == "%reserved_smem_offset_1":
            return f"(u64){self._whole.shared.reserved()}"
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
        if register in self._tagged:
            return f"emu_write_tagged(t, {self._line}, tagged + {self._tagged[register]}, (u{register.partition('_')[2]})({bits}));"
        width = register.partition("_")[2]
        return f"{register} = ({bits}) & 1;" if width == "1" else f"{register} = (u{width})({bits});"

    def site(
        self,
        line: int,
        space: str,
        nbytes: int,
        order: str,
        strength: str = "WEAK",
        is_narrow: bool = False,
        reaches_peers: bool = False,
        is_bulk: bool = False,
    ) -> str:
        index, self.last_space = len(self._whole.sites), space
        everything, used, self._used_bytes = 2**nbytes - 1, self._used_bytes, None
        unused = everything & ~used if used and used & everything else 0
        flags = f"{is_narrow:d}, {reaches_peers:d}, {is_bulk:d}"
        self._whole.sites.append(f"{{{line}, {index}, {space}, {nbytes}, {order}, {unused}, {strength}, {flags}}}")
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

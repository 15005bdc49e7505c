"""What C and CUDA C++ print alike: loops, branches, and scalar expressions with their common parts named."""

import collections
import contextlib
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator

from kernelgen.expr.dtypes import BOOL, FLOATS, INDEX, INTEGERS, NARROW_FLOATS, size_of
from kernelgen.expr.nodes import TRUE, Buffer, Const, Expr, Load, Op, Sum, Var, sum_text, walk
from kernelgen.ir.statements import NOTHING, Allocate, Attr, Block, Call, For, If, Seq, Stmt, Store
from kernelgen.ir.walk import expressions
from kernelgen.printers.names import MATH_FUNCTIONS, Names
from kernelgen.printers.prelude import Prelude, scalar_type

INFIX = {"add": "+", "sub": "-", "mul": "*", "div": "/", "quotient": "/", "remainder": "%", "and": "&&", "or": "||"}
INFIX |= {"lt": "<", "le": "<=", "ge": ">=", "eq": "==", "ne": "!=", "xor": "^"}
INFIX |= {"bitand": "&", "bitor": "|", "shl": "<<", "shr": ">>"}
_WIDENING = ("add", "sub", "mul", "neg", "abs", "shl")


def bracketed(text: str) -> str:
    """Unless it is one operand already."""
    depth = 0
    for character in text:
        depth += (character in "([{") - (character in ")]}")
        if not depth and character in " -":
            return f"({text})"
    return text


class Writer(ABC):
    """The base of all printers: statements and scalar expressions in C's syntax."""

    index_type: str
    infinity: str
    private_space = ""  # what a pointer to a thread's own memory begins with

    def __init__(self, prelude: Prelude, names: Names) -> None:
        self.prelude, self.names = prelude, names
        self.lines: list[str] = []
        self._depth = 0
        self._uses: collections.Counter[Expr] = collections.Counter()
        self._named: dict[object, str] = {}

    def line(self, text: str) -> None:
        self.lines.append("    " * self._depth + text)

    @contextlib.contextmanager
    def braces(self, header: str) -> Iterator[None]:
        if header == "else":
            self.lines[-1] += " else {"
        else:
            self.line(f"{header} {{".lstrip())
        self._depth += 1
        with self.names.scope():
            yield
        self._depth -= 1
        self.line("}")

    def buffer(self, buffer: Buffer) -> str:
        return self.names.of(buffer, buffer.name.partition("'")[0])

    def declared(self, buffer: Buffer) -> str:
        return self.names.anew(buffer, buffer.name.partition("'")[0])

    def variable(self, var: Var) -> str:
        loop = var.name.rpartition(":")[2]
        return self.names.of(var, loop.partition("'")[0])

    def statement(self, statement: Stmt) -> None:
        roots = expressions(statement)
        self._uses, self._named = collections.Counter(child for node in walk(*roots) for child in node.children), {}
        match statement:
            case Seq():
                for part in statement.parts:
                    self.statement(part)
            case Store():
                self.store(statement.target, statement.value)
            case Call("evaluate"):
                self.value(statement.args[0])
            case Call("keep_largest"):
                self.keep_largest(statement)
            case Call():
                self.call(statement)
            case For():
                self.loop(statement)
            case If():
                with self.braces(f"if ({self.value(statement.condition)})"):
                    self.statement(statement.body)
                if statement.otherwise != NOTHING:
                    with self.braces("else"):
                        self.statement(statement.otherwise)
            case Allocate():
                self.allocate(statement)
            case Block():
                self.line(f"/* {statement.name} */")
                self.statement(statement.body)
            case Attr():
                self.attribute(statement)

    def keep_largest(self, call: Call) -> None:
        *given, lanes = call.args
        assert isinstance(lanes, Const)
        kind = self.prelude.kind(call.writes[0].dtype, lanes.value)
        helper = self.prelude.need(call.name, f"kg_keep_largest_{8 * kind.size}x{kind.lanes}", kind, self.private_space)
        self.line(f"{helper}({', '.join(map(self.value, given))});")

    def loop(self, loop: For) -> None:
        start, stop = self.value(loop.start), self.value(loop.stop)
        if pragma := self.pragma(loop):
            self.line(f"#pragma {pragma}")
        with self.names.scope():
            var = self.variable(loop.var)
            with self.braces(f"for ({self.index_type} {var} = {start}; {var} < {stop}; {var}++)"):
                self.statement(loop.body)

    def attribute(self, attribute: Attr) -> None:
        if attribute.key == "part":
            self.line(f"/* the pipeline's {attribute.value} */")
        self.statement(attribute.body)

    def store(self, target: Load, value: Expr) -> None:
        text = self.value(value)
        self.line(f"{self.element(target)} = {text};")

    def element(self, element: Load) -> str:
        return f"{self.buffer(element.buffer)}[{self.value(element.indices[0])}]"

    def type_of(self, node: Expr) -> str:
        return {INDEX: self.index_type, BOOL: "int"}.get(node.dtype) or scalar_type(node.dtype)

    def remembered(self, key: object, kind: str, write: Callable[[], str], is_shared: bool) -> str:
        if key in self._named:
            return self._named[key]
        text = write()
        if is_shared and not text.isidentifier():
            self.line(f"const {kind} {(name := self.names.of(object(), 'v'))} = {text};")
            text = self._named[key] = name
        return text

    def is_shared(self, node: Expr) -> bool:
        return self._uses[node] > 1 and isinstance(node, Op | Load)

    def value(self, node: Expr) -> str:
        return self.remembered(node, self.type_of(node), lambda: self.scalar(node), self.is_shared(node))

    def operand(self, node: Expr) -> str:
        return bracketed(self.value(node))

    def choice(self, test: Expr, kind: str, *sides: Callable[[], str]) -> str:
        """Only the side that is taken is evaluated, with any statements that it needs."""
        condition, outer, written = self.value(test), (self.lines, self._named), []
        self._depth += 1
        for side in sides:
            self.lines, self._named = [], dict(outer[1])
            written.append((side(), self.lines))
        self._depth -= 1
        self.lines, self._named = outer
        if not any(lines for _, lines in written):
            return f"{bracketed(condition)} ? {bracketed(written[0][0])} : {bracketed(written[1][0])}"
        self.line(f"{kind} {(name := self.names.of(object(), 'v'))};")
        for header, (text, lines) in zip((f"if ({condition})", "else"), written, strict=True):
            with self.braces(header):
                self.lines += lines
                self.line(f"{name} = {text};")
        return name

    def literal(self, node: Const) -> str:
        value, dtype = node.value, node.dtype
        if dtype in NARROW_FLOATS:  # the only such constant is the zero that pads
            return "0"
        if dtype in FLOATS:
            if math.isfinite(value):
                return repr(value) + "f" * (dtype == "float32")
            return f"({self.infinity} - {self.infinity})" if math.isnan(value) else "-" * (value < 0) + self.infinity
        suffix = "U" * dtype.startswith("u") * (size_of(dtype) >= 4) + "LL" * dtype.endswith("64")
        return f"({value + 1}{suffix} - 1)" if value in (-(2**31), -(2**63)) else f"{int(value)}{suffix}"

    def scalar(self, node: Expr) -> str:
        match node:
            case Const():
                return self.literal(node)
            case Var():
                return self.variable(node)
            case Sum():
                return sum_text(node, self.operand)
            case Load() if node.mask is not TRUE:
                return self.choice(node.mask, self.type_of(node), lambda: self.element(node), lambda: "0")
            case Load():
                return self.element(node)
        assert isinstance(node, Op)
        text = self.operation(node)
        # C widens what is narrower than an int, so it would not wrap round.
        is_widened = node.dtype in INTEGERS and size_of(node.dtype) < 4 and node.name in _WIDENING
        return f"({self.type_of(node)})({text})" if is_widened else text

    def operation(self, node: Op) -> str:
        name, args, kind = node.name, node.args, self.type_of(node)
        match name:
            case "select":
                return self.choice(args[0], kind, lambda: self.value(args[1]), lambda: self.value(args[2]))
            case "checked":
                index, mask, size, buffer = args
                assert isinstance(buffer, Const)
                check = (
                    f'{self.prelude.need("check")}({(at := self.value(index))}, {self.value(size)}, "{buffer.value}");'
                )
                self.line(check if mask is TRUE else f"if ({self.value(mask)}) {check}")
                return at
            case "exp_of_negative":
                return self.operation(Op("exp", args, node.dtype))
            case "address" if isinstance(args[0], Load):
                return f"&{self.element(args[0])}"
            case _ if name.startswith("running_"):  # its vector loop had one iteration
                return self.value(args[0])
            case "not" | "neg":
                return "!-"[name == "neg"] + self.operand(args[0])
            case "cast" if {node.dtype, args[0].dtype}.isdisjoint(NARROW_FLOATS):
                return f"({kind}){self.operand(args[0])}"
            case "cast":
                half, way = (node.dtype, "narrow") if node.dtype in NARROW_FLOATS else (args[0].dtype, "widen")
                return f"{self.prelude.kind(half)(way)}({self.value(args[0])})"
            case "le" | "ge" if args[0].dtype == INDEX:
                sides = map(self.value, args)  # only a choice binds more loosely than a comparison
                return f" {INFIX[name]} ".join(bracketed(side) if "?" in side else side for side in sides)
            case _ if name in INFIX:
                return f" {INFIX[name]} ".join(map(self.operand, args))
            case _ if node.dtype in FLOATS and (function := "fabs" if name == "abs" else name) in MATH_FUNCTIONS:
                return f"{self.library(function + 'f' * (node.dtype == 'float32'))}({', '.join(map(self.value, args))})"
        helper = self.prelude.kind(
            f"int{32 if self.index_type == 'int' else 64}" if node.dtype == INDEX else node.dtype
        )(name)
        text = self.value(args[0])
        for other in args[1:]:
            text = f"{helper}({text}, {self.value(other)})"
        return text if args[1:] else f"{helper}({text})"

    @abstractmethod
    def library(self, function: str) -> str: ...

    @abstractmethod
    def pragma(self, loop: For) -> str | None: ...

    @abstractmethod
    def allocate(self, statement: Allocate) -> None: ...

    @abstractmethod
    def call(self, call: Call) -> None: ...

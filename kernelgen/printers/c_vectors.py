"""Vector expressions in C, as GCC's and Clang's vector types. A condition is a vector of integers that are 0 or -1."""

from abc import ABC

from kernelgen.expr.conditions import all_of, conjuncts, excess
from kernelgen.expr.dtypes import BOOL, FLOATS, INDEX, NARROW_FLOATS
from kernelgen.expr.nodes import TRUE, Const, Expr, Lane, Load, Op, Sum, Var, const, separate, stride_of, sum_text
from kernelgen.expr.simplify import maximum, minimum, substitute
from kernelgen.printers.prelude import Kind
from kernelgen.printers.writer import INFIX, Writer, bracketed


def _first_lanes(mask: Expr, lane: Var) -> Expr | None:
    """How many lanes it leaves on, if those are the first."""
    overs = [excess(part) for part in conjuncts(mask)]
    counts = [lane - over + 1 for over in overs if over is not None and stride_of(over, lane) == 1]
    return minimum(*counts) if len(counts) == len(overs) else None


def _offsets(index: Expr, lane: Var) -> list[int] | None:
    """Each lane's, if they are constants."""
    if index.variables != {lane} or index.buffers:
        return None
    values = [substitute(index, {lane: const(at)}) for at in range(lane.extent)]
    return (
        [each.value for each in values if isinstance(each, Const)]
        if all(isinstance(each, Const) for each in values)
        else None
    )


class VectorWriter(Writer, ABC):
    """Prints vector expressions and stores as C."""

    def kind(self, dtype: str, lanes: int) -> Kind:
        return self.prelude.kind("int32" if dtype in (INDEX, BOOL) else dtype, lanes)

    def vector(self, node: Expr, lanes: int) -> str:
        kind = self.kind(node.dtype, lanes)
        if node.lanes == 1:
            return f"{kind('splat')}({self.value(node)})"
        return self.remembered(node, str(kind), lambda: self._vector(node, kind), self.is_shared(node))

    def _vector(self, node: Expr, kind: Kind) -> str:
        match node:
            case Lane():
                return f"{kind('lanes')}()"
            case Sum():
                return sum_text(
                    node,
                    lambda term: bracketed(
                        self.vector(term, kind.lanes) if term.lanes > 1 else f"(int32_t){self.operand(term)}"
                    ),
                )
            case Load():
                return self._load(node, kind)
        assert isinstance(node, Op)
        return self._operation(node, kind)

    def _operation(self, node: Op, kind: Kind) -> str:
        name, args = node.name, node.args

        def of(arg: Expr) -> str:
            return self.vector(arg, kind.lanes)

        match name, args:
            case "select", (test, a, b) if test.lanes == 1:
                return self.choice(test, str(kind), lambda: of(a), lambda: of(b))
            case "select", (test, a, b):
                return f"{kind('select')}({self.mask(test, kind.mask)}, {of(a)}, {of(b)})"
            case "broadcast", _:
                return of(args[0])
            case "cast", (Op("cast", (word,), "int8" | "uint8" as byte),) if word.dtype == "int32" and kind.size == 4:
                low = f"{bracketed(of(word))} {'& 255' if byte == 'uint8' else '<< 24 >> 24'}"  # it stays in its lane
                return f"__builtin_convertvector({low}, {kind})"
            case "cast", (source,) if {node.dtype, source.dtype}.isdisjoint(NARROW_FLOATS):
                return self._converted(of(source), self.kind(source.dtype, kind.lanes), kind)
            case "cast", (source,):
                return (
                    f"{kind('narrow') if node.dtype in NARROW_FLOATS else kind.of(source.dtype)('widen')}({of(source)})"
                )
            case ("add", (c, Op("mul", (a, b)) as product)) | ("add", (Op("mul", (a, b)) as product, c)) if (
                node.dtype in FLOATS and product.lanes > 1 and not self.is_shared(product)
            ):
                return f"{kind('fma')}({of(a)}, {of(b)}, {of(c)})"
            case "add", (c, Op("dot4", (a, b)) as product) if product.lanes > 1:
                return f"{kind('add_dot4')}({of(c)}, {of(a)}, {of(b)})"
            case _ if name.startswith("running_"):
                return f"{kind('running', name.removeprefix('running_'))}({of(args[0])})"
            case "neg", _:
                return f"-{bracketed(of(args[0]))}"
            case _ if name in INFIX:
                return f" {INFIX[name]} ".join(bracketed(of(arg)) for arg in args)
        text = of(args[0])
        for other in args[1:]:
            text = f"{kind(name)}({text}, {of(other)})"
        return text if args[1:] else f"{kind(name)}({text})"

    def _converted(self, text: str, source: Kind, kind: Kind) -> str:
        """gcc would take the vector apart for a step between bytes and words."""
        if not source.is_float and source.size < min(4, kind.size):
            text = f"{source('extend', wide := f'int{min(32, 8 * kind.size)}')}({text})"
            if kind.dtype == wide:
                return text
        elif source.size == 4 and kind.size == 1 and not source.is_float:
            text = f"__builtin_convertvector({text}, {kind.of('uint16')})"
        return f"__builtin_convertvector({text}, {kind})"

    def mask(self, test: Expr, kind: Kind) -> str:
        if test.lanes == 1:
            return f"{kind('splat')}({self.operand(test)} ? -1 : 0)"
        return self.remembered((test, kind.name), str(kind), lambda: self._mask(test, kind), self.is_shared(test))

    def _mask(self, test: Expr, kind: Kind) -> str:
        assert isinstance(test, Op)
        lane, over = Lane("lane", kind.lanes), excess(test)
        if test.name in ("and", "or"):
            return f" {INFIX[test.name][0]} ".join(bracketed(self.mask(part, kind)) for part in test.args)
        if test.name == "not":
            return f"~{bracketed(self.mask(test.args[0], kind))}"
        if over is not None and (stride := stride_of(over, lane)) in (1, -1):
            bound = lane - over + 1 if stride == 1 else over + lane
            bound = bound if kind.size >= 4 else maximum(0, minimum(bound, kind.lanes))
            return f"{'~' * (stride == -1)}{kind('first')}({self.value(bound)})"
        a, b = (bracketed(self.vector(arg, kind.lanes)) for arg in test.args)
        is_as_wide = self.kind(test.args[0].dtype, 1).size == kind.size
        return (
            f"({kind})({a} {INFIX[test.name]} {b})"
            if is_as_wide
            else f"__builtin_convertvector({a} {INFIX[test.name]} {b}, {kind})"
        )

    def place(self, element: Load, lanes: int) -> tuple[str, Expr]:
        """An address, and what the lanes add to it."""
        index = element.indices[0]
        if isinstance(index, Op) and index.name == "checked":
            index, mask, size, label = index.args
            assert isinstance(label, Const)
            kind = self.kind(INDEX, lanes)
            given = f'{self.vector(index, lanes)}, {self.mask(mask, kind)}, {self.value(size)}, "{label.value}"'
            self.line(f"{kind('check_lanes')}({given});")
        moving, base = separate(index, [Lane("lane", lanes)])
        name, offset = self.buffer(element.buffer), self.value(base)
        # Where lanes are off, the first may lie outside the array.
        return f"&{name}[{offset}]" if element.mask is TRUE and moving is Lane(
            "lane", lanes
        ) else f"{name} + {bracketed(offset)}", moving

    def _load(self, element: Load, kind: Kind) -> str:
        parts, lane = conjuncts(element.mask), Lane("lane", kind.lanes)
        mask = all_of(part for part in parts if part.lanes > 1)
        if mask is not element.mask:
            uniform, rest = (
                all_of(part for part in parts if part.lanes == 1),
                Load(element.buffer, element.indices, mask),
            )
            return self.choice(uniform, str(kind), lambda: self._load(rest, kind), lambda: f"({kind}){{0}}")
        address, moving = self.place(element, kind.lanes)
        if moving is lane:
            helper, *more = self._masking(mask, kind, "load")
            return f"{helper}({', '.join([address, *more])})"
        offsets = _offsets(moving, lane)
        if (
            offsets
            and max(offsets) - min(offsets) < 2 * kind.lanes
            and (mask is TRUE or len(set(offsets)) == kind.lanes)
        ):
            return self._shuffled(
                f"{address} + {min(offsets)}".removesuffix(" + 0"), [at - min(offsets) for at in offsets], mask, kind
            )
        return f"{kind('gather')}({address}, {self.vector(moving, kind.lanes)}, {self.mask(mask, kind.mask)})"

    def _masking(self, mask: Expr, kind: Kind, verb: str) -> tuple[str, ...]:
        """The helper for a contiguous access, and its last argument if it is masked."""
        if mask is TRUE:
            return (kind(verb),)
        if (count := _first_lanes(mask, Lane("lane", kind.lanes))) is not None:
            return kind(f"{verb}_first"), self.value(count)
        return kind(f"{verb}_masked"), self.mask(mask, kind.mask)

    def _shuffled(self, address: str, offsets: list[int], mask: Expr, kind: Kind) -> str:
        """Elements that lie close together: at most two loads, which overlap rather than read beyond the last."""
        lanes, span = kind.lanes, max(offsets) + 1
        second = max(0, span - lanes)
        picks = [at if at < lanes else at - second + lanes for at in offsets]
        halves = []
        for half, start in enumerate([0, second][: 1 + bool(second)]):
            where = f"{address} + {start}".removesuffix(" + 0")
            if mask is not TRUE:
                wanted = [picks.index(at) if at in picks else lanes for at in range(half * lanes, (half + 1) * lanes)]
                given = f"{self.mask(mask, kind.mask)}, ({kind.mask}){{0}}, {str(wanted)[1:-1]}"
                moved = f"{self.prelude.need('shuffle')}({kind.mask}, {given})"
                halves.append(f"{kind('load_masked')}({where}, {moved})")
            else:
                halves.append(f"{kind('load')}({where})" if span >= lanes else f"{kind('load_first')}({where}, {span})")
        both = ", ".join([*halves, f"({kind}){{0}}"][:2])
        return f"{self.prelude.need('shuffle')}({kind.mask}, {both}, {str(picks)[1:-1]})"

    def operation(self, node: Op) -> str:
        if not node.name.startswith("across_"):
            return super().operation(node)
        (terms,) = node.args
        helper = self.kind(node.dtype, terms.lanes)("across", node.name.removeprefix("across_"))
        return f"{helper}({self.vector(terms, terms.lanes)})"

    def store(self, target: Load, value: Expr) -> None:
        if target.lanes == 1:
            super().store(target, value)
            return
        kind = self.kind(target.dtype, target.lanes)
        text = self.vector(value, kind.lanes)
        address, moving = self.place(target, kind.lanes)
        if moving is Lane("lane", kind.lanes):
            helper, *more = self._masking(target.mask, kind, "store")
        else:
            helper, more = kind("scatter"), [self.vector(moving, kind.lanes), self.mask(target.mask, kind.mask)]
        self.line(f"{helper}({', '.join([address, text, *more])});")

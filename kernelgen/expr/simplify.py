"""Makes operations in their simplest form, and rewrites expressions through that.

Only indices and conditions obey algebra. Arithmetic on data stays as it was written, since it rounds or wraps.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

from kernelgen.expr.conditions import all_of, any_of, at_most, below, equal, in_range, negation, within
from kernelgen.expr.division import floordiv, mod, recombined
from kernelgen.expr.dtypes import BOOL, INDEX, INTEGERS, NARROW_FLOATS, integer_range
from kernelgen.expr.facts import NO_FACTS, Facts
from kernelgen.expr.nodes import (
    FALSE,
    TRUE,
    Const,
    Expr,
    Index,
    Load,
    Op,
    Sum,
    Var,
    as_expr,
    const,
    operands_of,
    weighted,
)

COMPARISONS = ("lt", "le", "ge", "eq", "ne")


def _extreme(name: str, indices: Iterable[Index], facts: Facts) -> Expr:
    sign = 1 if name == "min" else -1
    kept: list[Expr] = []
    for new in (part for index in indices for part in operands_of(as_expr(index), name)):
        if not any(facts.bounds((old - new) * sign).high <= 0 for old in kept):
            kept = [*(old for old in kept if facts.bounds((new - old) * sign).high > 0), new]
    return kept[0] if len(kept) == 1 else Op(name, tuple(sorted(kept, key=lambda each: each.rank)), INDEX)


def minimum(*indices: Index, facts: Facts = NO_FACTS) -> Expr:
    return _extreme("min", indices, facts)


def maximum(*indices: Index, facts: Facts = NO_FACTS) -> Expr:
    return _extreme("max", indices, facts)


def select(condition: Expr, a: Expr, b: Expr) -> Expr:
    """It evaluates only the side that it takes."""
    if isinstance(condition, Const) or a is b:
        return b if condition is FALSE else a
    match a:
        case Op("select", (inner, value, other)) if other is b and not inner.buffers:
            return Op("select", (all_of([condition, inner]), value, b), a.dtype)
    return Op("select", (condition, a, b), a.dtype)


def cast(value: Expr, dtype: str) -> Expr:
    if value.dtype == dtype:
        return value
    if isinstance(value, Op) and value.name == "cast" and dtype == value.args[0].dtype and dtype in NARROW_FLOATS:
        return value.args[0]
    if (
        isinstance(value, Op)
        and value.name == "select"
        and value.args[2] is const(0, value.dtype)
        and dtype in NARROW_FLOATS
    ):
        return select(value.args[0], cast(value.args[1], dtype), const(0, dtype))
    if value.dtype == BOOL:
        return select(value, cast(const(1), dtype), cast(const(0), dtype))
    if isinstance(value, Const) and value.dtype == INDEX:
        is_exact = integer_range(dtype)[0] <= value.value <= integer_range(dtype)[1] if dtype in INTEGERS else False
        if is_exact or dtype in ("float32", "float64"):
            return const(value.value, dtype)
    return Op("cast", (value,), dtype)


def _of_indices(name: str, args: Sequence[Expr], facts: Facts) -> Expr:
    a, b = args[0], args[-1]
    match name:
        case "add" | "sub":
            return recombined(a + b if name == "add" else a - b, facts)
        case "neg":
            return -a
        case "abs":
            return select(at_most(0, a, facts), a, -a)
        case "mul" if isinstance(a, Const):
            return b * int(a.value)
        case "mul" if isinstance(b, Const):
            return a * int(b.value)
        case "floordiv" | "mod" if isinstance(b, Const) and b.value > 0:
            return (floordiv if name == "floordiv" else mod)(a, b.value, facts)
        case "min" | "max":
            return _extreme(name, args, facts)
        case "lt":
            return below(a, b, facts)
        case "le" | "ge":
            return at_most(a, b, facts) if name == "le" else at_most(b, a, facts)
        case "eq" | "ne":
            return equal(a, b, facts) if name == "eq" else negation(equal(a, b, facts))
    return Op(name, tuple(args), INDEX)


def make(name: str, *args: Expr, facts: Facts = NO_FACTS) -> Expr:
    """Any operation but a cast, of arguments that are simplified already."""
    match name:
        case "and" | "or":
            return (all_of if name == "and" else any_of)(args)
        case "not":
            return negation(args[0])
        case "select":
            return select(*args)
    if args[0].dtype == INDEX:
        return _of_indices(name, args, facts)
    return Op(name, args, BOOL if name in COMPARISONS else args[0].dtype)


def rebuild(node: Expr, children: Sequence[Expr], facts: Facts = NO_FACTS) -> Expr:
    match node:
        case Sum():
            parts = zip(children, (factor for _, factor in node.terms), strict=True)
            return recombined(weighted(parts, node.constant), facts)
        case Load():
            return Load(node.buffer, tuple(children[:-1]), children[-1])
        case Op("cast"):
            return cast(children[0], node.dtype)
        case Op("float_bits"):  # of a float, as an integer
            return Op(node.name, tuple(children), node.dtype)
        case Op():
            return make(node.name, *children, facts=facts)
    return node


def substitute(expr: Expr, values: Mapping[Var, Expr]) -> Expr:
    """All at once: a variable in one of the values is not replaced again."""
    done: dict[Expr, Expr] = {}

    def visit(node: Expr) -> Expr:
        if node.variables.isdisjoint(values):
            return node
        if node not in done:
            done[node] = values[node] if isinstance(node, Var) else rebuild(node, [*map(visit, node.children)])
        return done[node]

    return visit(expr)


def replaced(expr: Expr, parts: Mapping[Expr, Expr]) -> Expr:
    done = dict(parts)

    def visit(node: Expr) -> Expr:
        if node not in done:
            children = tuple(map(visit, node.children))
            done[node] = node if children == node.children else rebuild(node, children)
        return done[node]

    return visit(expr)


def replace_loads(expr: Expr, change: Callable[[Load], Expr]) -> Expr:
    """Each is changed after those within its indices."""
    done: dict[Expr, Expr] = {}

    def visit(node: Expr) -> Expr:
        if node.buffers and node not in done:
            children = tuple(map(visit, node.children))
            new = node if children == node.children else rebuild(node, children)
            done[node] = change(new) if isinstance(node, Load) and isinstance(new, Load) else new
        return done.get(node, node)

    return visit(expr)


def simplify(expr: Expr, facts: Facts) -> Expr:
    """An expression that equals it wherever the facts hold."""
    if not facts.bear_on(expr):
        return expr
    if (done := facts.simplified.get(expr)) is None:
        if expr in facts.truths:
            done = const(facts.truths[expr], BOOL)
        elif isinstance(expr, Var):
            low, high = facts.bounds(expr)
            done = const(low) if low == high and expr.lanes == 1 else expr
        else:
            done = rebuild(expr, [simplify(child, facts) for child in expr.children], facts)
        facts.simplified[expr] = done
    return done


def guarded_loads(expr: Expr, facts: Facts) -> Iterator[tuple[Load, Facts]]:
    """Each load, with what is known wherever it is evaluated."""
    seen: set[tuple[Expr, Facts]] = set()
    stack = [(expr, facts)]
    while stack:
        node, known = entry = stack.pop()
        if not node.buffers or entry in seen:
            continue
        seen.add(entry)
        if isinstance(node, Load):
            yield node, known
        if isinstance(node, Op) and node.name == "select":
            condition, a, b = node.args
            stack += [(b, known.assuming(condition, False)), (a, known.assuming(condition)), (condition, known)]
        else:
            stack += [(child, known) for child in reversed(node.children)]


def kept_in_bounds(expr: Expr, valid: Expr | None = None) -> Expr:
    """For an expression that will be evaluated in more places than it was written for, where its value is not used.

    A load that could then leave its tensor gives 0 instead. `valid`, if known, holds in the places of old.
    """
    needed: dict[Load, set[Expr]] = {}
    for read, facts in guarded_loads(expr, Facts().assuming(in_range(expr.variables))):
        if (inside := within(read.buffer, read.indices, facts)) is not TRUE:
            parts = [part for part in operands_of(valid or TRUE, "and") if part.variables & inside.variables]
            suffices = parts and within(read.buffer, read.indices, facts.assuming(all_of(parts))) is TRUE
            needed.setdefault(read, set()).update(parts if suffices else [inside])
    done: dict[Expr, Expr] = {}

    def visit(node: Expr) -> Expr:
        if node.buffers and node not in done:
            done[node] = rebuild(node, [*map(visit, node.children)])
            if isinstance(node, Load) and node in needed:
                done[node] = select(all_of(map(visit, needed[node])), done[node], const(0, node.dtype))
        return done.get(node, node)

    return visit(expr) if needed else expr

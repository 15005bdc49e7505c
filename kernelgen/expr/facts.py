"""What is known at a place in a program, and the bounds of integers that follow from it."""

from collections.abc import Mapping

from kernelgen.expr.dtypes import INDEX, integer_range, is_integer
from kernelgen.expr.intervals import Interval
from kernelgen.expr.nodes import (
    TRUE,
    Const,
    Expr,
    Op,
    Size,
    Sum,
    Var,
    from_terms,
    operands_of,
    remembered,
    terms_of,
    walk,
)

_FAR = 2**80
_ANY, _NOTHING = Interval(-_FAR, _FAR), Interval(0, 0)


@remembered
def _has_choice(expr: Expr) -> bool:
    """Its bounds then take further facts, under which a known sum that holds it would be tried again without end."""
    return any(isinstance(node, Op) and node.name == "select" for node in walk(expr))


class Facts:
    """What is known at a place in a program: each variable's range, and the conditions added by `assuming`."""

    def __init__(self, limits: Mapping[Expr, Interval] | None = None, truths: Mapping[Expr, bool] | None = None):
        self._limits = limits or {}  # of integers, and of sums without a constant
        self.truths = truths or {}  # of the other conditions
        self._sums = [
            (dict(form.terms), limit)
            for form, limit in self._limits.items()
            if isinstance(form, Sum) and not _has_choice(form)
        ]
        self._variables = frozenset(var for known in (*self._limits, *self.truths) for var in known.variables)
        self._bounds: dict[Expr, Interval] = {}
        self._further: dict[tuple[Expr, bool], Facts] = {}
        self.simplified: dict[Expr, Expr] = {}

    def bear_on(self, expr: Expr) -> bool:
        return not expr.variables.isdisjoint(self._variables) or bool(expr.buffers and (self._limits or self.truths))

    def assuming(self, condition: Expr, holds: bool = True) -> "Facts":
        if condition is TRUE and holds:
            return self
        if (further := self._further.get((condition, holds))) is None:
            limits, truths = dict(self._limits), dict(self.truths)
            self._learn(condition, holds, limits, truths)
            further = Facts(limits, truths)
            if self is not NO_FACTS:  # which lives for ever
                self._further[condition, holds] = further
        return further

    def _learn(self, condition: Expr, holds: bool, limits: dict[Expr, Interval], truths: dict[Expr, bool]) -> None:
        for part in operands_of(condition, "and" if holds else "or"):
            if isinstance(part, Op) and part.name == "not":
                self._learn(part.args[0], not holds, limits, truths)
            elif limit := self._limit(part, holds):
                limits[part.children[0]] = limits.get(part.children[0], _ANY).meet(limit)
            else:
                truths[part] = holds

    def _limit(self, condition: Expr, holds: bool) -> Interval | None:
        """Of the integer that a condition compares with a constant."""
        match condition:
            case Op("le" | "ge" | "eq" | "ne" as name, (form, Const(bound))) if is_integer(form.dtype):
                if name in ("le", "ge"):
                    bound += 0 if holds else 1 if name == "le" else -1
                    return Interval(-_FAR, bound) if (name == "le") == holds else Interval(bound, _FAR)
                if (name == "eq") == holds:
                    return Interval(bound, bound)
        return None

    def bounds(self, expr: Expr) -> Interval:
        """Of an integer. They may be wider than its true range, and are empty only where no code can run."""
        if not self.bear_on(expr):
            if "range" not in (cache := vars(expr)):
                cache["range"] = NO_FACTS._derive(expr)
            found: Interval = cache["range"]
            return found
        if (known := self._bounds.get(expr)) is None:
            self._bounds[expr] = limit = self._limits.get(expr, _ANY)  # a known sum may lead back to this expression
            known = self._bounds[expr] = self._derive(expr).meet(limit)
        return known

    def _derive(self, expr: Expr) -> Interval:
        match expr:
            case Const():
                return Interval(expr.value, expr.value)
            case Size():
                return Interval(expr.least, expr.extent - 1)
            case Var():
                return Interval(0, expr.extent - 1)
            case Sum():
                return self._of_sum(expr)
        whole = Interval(*integer_range(expr.dtype))
        found = self._of_op(expr) if isinstance(expr, Op) else None
        # Data wraps round, so it keeps its bounds only if they fit.
        return found if found and (expr.dtype == INDEX or found.hull(whole) == whole) else whole

    def _term_by_term(self, terms: Mapping[Expr, int], constant: int) -> Interval:
        total = Interval(constant, constant)
        for term, factor in terms.items():
            total = total.plus(self.bounds(term), factor)
        return total

    def _of_sum(self, expr: Sum) -> Interval:
        terms, constant = terms_of(expr)
        best = self._term_by_term(terms, constant)
        for known, limit in self._sums:
            for times in {terms[term] // known[term] for term in known.keys() & terms.keys()} - {0}:
                rest = {t: left for t in terms | known if (left := terms.get(t, 0) - times * known.get(t, 0))}
                if len(rest) < len(terms):
                    best = best.meet(self.bounds(from_terms(rest, constant)).plus(limit, times))
                elif len(rest) == len(terms):
                    best = best.meet(self._term_by_term(rest, constant).plus(limit, times))
        return best

    def _of_op(self, op: Op) -> Interval | None:
        if op.name == "select":
            condition, *sides = op.args
            ends = [self.assuming(condition, not at).bounds(side) for at, side in enumerate(sides)]
            return ends[0].hull(ends[1]) if ends[0].size and ends[1].size else max(ends, key=lambda end: end.size)
        if not all(is_integer(arg.dtype) for arg in op.args):
            return None
        each = [self.bounds(arg) for arg in op.args]
        a, b = each[0], each[-1]
        match op.name:
            case "cast":
                return a
            case "add" | "sub":
                return a.plus(b, 1 if op.name == "add" else -1)
            case "neg":
                return _NOTHING.plus(a, -1)
            case "abs":
                return Interval(0, max(-a.low, a.high))
            case "xor" | "bitor" if min(a.low, b.low) >= 0:
                return Interval(0, 2 ** max(a.high, b.high).bit_length() - 1)
            case "bitand" if max(a.low, b.low) >= 0:
                return Interval(0, min(end.high for end in each if end.low >= 0))
            case "shl" if 0 <= b.low <= b.high < 64:
                return a.times(Interval(1 << b.low, 1 << b.high))
            case "shr" if 0 <= b.low <= b.high < 64:
                return Interval(min(a.low >> b.low, a.low >> b.high), max(a.high >> b.low, a.high >> b.high))
            case "mul":
                return a.times(b)
            case "min" | "max":
                pick = min if op.name == "min" else max
                return Interval(pick(end.low for end in each), pick(end.high for end in each))
            case "floordiv" | "quotient" if 0 < b.low <= b.high:
                return Interval(min(a.low // b.low, a.low // b.high), max(a.high // b.low, a.high // b.high))
            case "mod" | "remainder" if b.low > 0:
                return Interval(0, min(a.high, b.high - 1) if a.low >= 0 else b.high - 1)
        return None


NO_FACTS = Facts()

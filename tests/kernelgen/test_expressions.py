"""The simplifier and its analyses, against Python's own arithmetic at every point."""

import itertools
import operator

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kernelgen.expr.conditions import at_most, below
from kernelgen.expr.division import floordiv, mod
from kernelgen.expr.facts import NO_FACTS
from kernelgen.expr.intervals import Interval, IntervalSet
from kernelgen.expr.nodes import FALSE, TRUE, Const, Sum, Var, const
from kernelgen.expr.simplify import make, minimum, simplify
from kernelgen.expr.windows import always, sometimes, union, window

X, Y, Z = VARIABLES = Var("x", 4), Var("y", 6), Var("z", 3)
POINTS = [dict(zip(VARIABLES, each, strict=True)) for each in itertools.product(range(4), range(6), range(3))]
PYTHON = {name: getattr(operator, name) for name in "add sub mul floordiv mod lt le ge eq ne".split()}
PYTHON |= {"min": min, "max": max, "not": operator.not_, "select": lambda test, a, b: a if test else b}
PYTHON |= {"and": lambda *parts: all(parts), "or": lambda *parts: any(parts), "abs": abs}


def comparisons(of):
    return st.tuples(st.sampled_from(["lt", "le", "ge", "eq", "ne"]), of, of)


def _larger(of):
    return st.one_of(
        st.tuples(st.sampled_from(["add", "add", "sub", "min", "max", "mul"]), of, of),
        st.tuples(st.just("add"), st.tuples(st.just("mul"), of, st.sampled_from([-3, 2, 3, 4, 6, 12])), of),
        st.tuples(st.sampled_from(["floordiv", "mod"]), of, st.sampled_from([1, 2, 3, 4, 6, 8, 12])),
        st.tuples(st.just("select"), comparisons(of), of, of),
        st.tuples(st.just("abs"), of),
    )


indices = st.recursive(
    st.sampled_from(VARIABLES) | st.sampled_from(VARIABLES) | st.integers(-9, 9), _larger, max_leaves=7
)
conditions = st.recursive(
    comparisons(indices),
    lambda of: st.tuples(st.sampled_from(["and", "or"]), of, of) | st.tuples(st.just("not"), of),
    max_leaves=3,
)


def built(tree):
    return (
        make(tree[0], *map(built, tree[1:]))
        if isinstance(tree, tuple)
        else const(tree)
        if isinstance(tree, int)
        else tree
    )


def value(node, point):
    """Of a tree as it was written, or of an expression."""
    if isinstance(node, tuple):
        return PYTHON[node[0]](*(value(each, point) for each in node[1:]))
    if isinstance(node, int | Var | Const):
        return node if isinstance(node, int) else point[node] if isinstance(node, Var) else node.value
    if isinstance(node, Sum):
        return node.constant + sum(value(term, point) * factor for term, factor in node.terms)
    return value((node.name, *node.args), point)


@settings(max_examples=150)
@given(indices | conditions, conditions)
def test_simplifying_keeps_every_value_where_the_facts_hold(tree, fact):
    facts = NO_FACTS.assuming(built(fact))
    plain = built(tree)
    informed = simplify(plain, facts)
    for point in POINTS:
        assert value(plain, point) == (expected := value(tree, point))
        if value(fact, point):
            assert value(informed, point) == expected
            assert plain.dtype == "bool" or facts.bounds(plain).low <= expected <= facts.bounds(plain).high


@settings(max_examples=80)
@given(indices, indices, conditions)
def test_windows_hold_every_value(first, second, test):
    running = frozenset([Y, Z])
    windows = [window(built(tree), running, NO_FACTS) for tree in (first, second)]
    ever, everywhere = sometimes(built(test), running), always(built(test), running)
    assert not any(each.variables & running for each in (ever, everywhere, *(its.start for its in windows)))
    for point in POINTS:
        for tree, own in zip((first, second), windows, strict=True):
            assert all(
                0 <= value(tree, point) - value(its.start, point) < its.size for its in (own, union(windows) or own)
            )
        assert value(everywhere, point) <= value(test, point) <= value(ever, point)


@given(*[st.lists(st.builds(Interval, st.integers(-9, 9), st.integers(-9, 9)), max_size=4)] * 2)
def test_interval_sets_are_sets(a, b):
    def members(intervals):
        return {at for low, high in intervals for at in range(low, high + 1)}

    first, second = IntervalSet.of(a), IntervalSet.of(b)
    assert members((first | second).intervals) == members(a) | members(b)
    assert members((first & second).intervals) == members(a) & members(b)
    assert members(first.complement(Interval(-5, 5)).intervals) == set(range(-5, 6)) - members(a)
    assert first == IntervalSet.of(Interval(at, at) for at in members(a))


@pytest.mark.parametrize(
    ("found", "simplest"),
    [
        (floordiv(X * 6 + Y, 6), X),
        (mod(X * 6 + Y, 6), Y),
        (floordiv(X * 6 + Y, 12), floordiv(X, 2)),
        (floordiv(floordiv(X * 7 + Y, 2), 3), floordiv(X * 7 + Y, 6)),
        (make("add", floordiv(X * 7 + Y, 5) * 5, mod(X * 7 + Y, 5)), X * 7 + Y),
        (minimum(X, 7, X + 1), X),
        (below(X * 6 + Y, 18), at_most(X, 2)),
        (below(floordiv(Y, 2), 2), at_most(Y, 3)),
        (make("eq", X * 2, Y * 4 + 1), FALSE),
        (simplify(below(X * 4 + Y, 12), NO_FACTS.assuming(below(X * 4 + Y + Z, 11))), TRUE),
        (Y + X * 2 - Y, X * 2),
    ],
)
def test_known_forms(found, simplest):
    assert found is simplest


def test_expressions_are_immutable_keys():
    assert {X + Y: 1}[Y + X] == 1
    assert const(0.0, "float32") is not const(-0.0, "float32")
    with pytest.raises(AttributeError):
        X.extent = 5

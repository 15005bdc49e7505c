import contextlib

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from farm.search.bounds import bounds
from farm.search.expression import Expression, ExpressionError, UndefinedError
from tests.fuzz.expressions import NAMES, expressions, python_value

points = st.fixed_dictionaries(dict.fromkeys(NAMES, st.integers(-6, 6)))


@settings(max_examples=300)
@given(expressions, points)
def test_agrees_with_python(text, names):
    expected = python_value(text, names)
    if expected is None:
        with pytest.raises(UndefinedError):
            Expression(text)(names)
    else:
        assert Expression(text)(names) == expected


@settings(max_examples=300)
@given(expressions, points, st.integers(0, 4), st.integers(0, 4))
def test_bounds_hold_the_value(text, names, below, above):
    value = python_value(text, names)
    low, high = bounds(Expression(text).tree, {name: (at - below, at + above) for name, at in names.items()})
    assert value is None or low <= value <= high


@given(st.text(alphabet="AB01 ()[],.+-*/%<>=!~'\"\\\n\0ifnot_", max_size=20))
def test_any_text_gives_a_value_or_our_error(text):
    with contextlib.suppress(ExpressionError):
        expression = Expression(text)
        assert isinstance(expression(dict.fromkeys(expression.names, 3)), int | float | str)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("__import__('os').system('true')", "the only functions"),
        ("abs(A)", "calls abs"),
        ("A.real", "holds `A.real`"),
        ("[x for x in (1, 2)]", "holds"),
        ("9 ** 9 ** 9 ** 9", "1024 bits"),
        ("1 << 10 ** 12", "1024 bits"),
        ("2.0 ** 2000", "1024 bits"),
        ("'a' * 10 ** 12", "arithmetic on the string"),
        ("'%999999999999d' % 1", "arithmetic on the string"),
        ("A > 1 && A < 4", "write and, or, not"),
        ("-" * 3000 + "1", "nested"),
        ("1+" * 4000 + "1", "nested"),
        ("1" * 20000, "longer than"),
        ("A < 'x'", "cannot be evaluated"),
    ],
    ids=lambda value: value[:20],
)
def test_refuses(text, cause):
    with pytest.raises(ExpressionError, match=cause):
        Expression(text)({"A": 3})


def test_strings_and_both_spellings_of_booleans():
    assert Expression("KIND == 'rows' and PACK == true and PACK == True")({"KIND": "rows", "PACK": True})


def test_an_unknown_name_gets_a_suggestion():
    with pytest.raises(ExpressionError, match="unknown name TILES; did you mean TILE"):
        Expression("min(TILES, 4)").require_names(["TILE", "N"])

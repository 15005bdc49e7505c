"""Random expressions over the names A, B and C, as text."""

from hypothesis import strategies as st

NAMES = ("A", "B", "C")


def _grow(parts):
    def joined(operators):
        return st.tuples(parts, st.sampled_from(operators), parts).map(lambda p: f"({p[0]} {p[1]} {p[2]})")

    return st.one_of(
        joined(["+", "-", "*", "//", "%", "/"]),
        joined(["<", "<=", "==", "!=", ">", ">=", "and", "or"]),
        st.tuples(st.sampled_from(["-", "not "]), parts).map(lambda p: f"({p[0]}{p[1]})"),
        st.tuples(st.sampled_from(["min", "max", "ceil_div"]), parts, parts).map(lambda p: "{}({}, {})".format(*p)),
        st.tuples(parts, parts, parts).map(lambda p: "({} if {} else {})".format(*p)),
        st.tuples(parts, parts, parts).map(lambda p: "({} < {} <= {})".format(*p)),
        st.tuples(parts, parts, parts).map(lambda p: "({} in ({}, {}))".format(*p)),
    )


expressions = st.recursive(st.one_of(st.sampled_from(NAMES), st.integers(0, 9).map(str)), _grow, max_leaves=8)


def python_value(text, names):
    """Python's own answer, or None where it has none."""
    try:
        return eval(text, {"ceil_div": lambda a, b: -(-a // b)}, dict(names))
    except ZeroDivisionError:
        return None

import csv
import io
import json
import shlex

import pytest
from hypothesis import given
from hypothesis import strategies as st

from farm.records.errors import FarmError
from farm.text.configs import config_text, parse_config

TEXTS = st.one_of(st.text("aB1 ,;=<>[]{}'\"\\$*\t"), st.sampled_from(["vec_ld", "a vec_st", "a,B=2", "Tile<4, 8>"]))
VALUES = st.one_of(st.integers(), st.floats(allow_nan=False), TEXTS)
TRANSFORMS = st.sampled_from([(), ("vec_ld",), ("vec_st", "prefetch_L2")])


def read(text):
    found = parse_config(text)
    return {name: readings[0] for name, readings in found.readings.items()}, found.transforms


@given(st.dictionaries(st.sampled_from(["A", "B", "vec_ld"]), VALUES), TRANSFORMS)
def test_what_is_printed_reads_back(config, transforms):
    expected = {name: str(value) for name, value in config.items()}, transforms
    assert read(config_text(config, transforms)) == expected
    assert read(json.dumps({"id": 1, "config": config, "transforms": transforms})) == expected
    csv.writer(cells := io.StringIO()).writerow([json.dumps(config), json.dumps(transforms)])
    assert read(cells.getvalue()) == expected
    assert read(repr(config))[0] == expected[0]


@pytest.mark.parametrize("value", ["unsigned int", "Tile<4, 8>", "{1,2}", "a[0]*$b", "", "it's"])
def test_a_config_passes_through_a_shell_unquoted(value):
    words = shlex.split(config_text({"A": 1, "T": value}, ["vec_ld"]))
    assert read(" ".join(words)) == ({"A": "1", "T": value}, ("vec_ld",))


@pytest.mark.parametrize(
    ("text", "cause"),
    [("A", "not of the form"), ("A=1,A=2", "twice"), ("{A: 1}", "single quotes"), ("[1, 2]", "not one config")],
)
def test_bad_text(text, cause):
    with pytest.raises(FarmError, match=cause):
        parse_config(text)

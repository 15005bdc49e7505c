"""Random expressions, with their constants folded in, give in C what they give in Python."""

import ctypes
import itertools
import random
import subprocess
from pathlib import Path

import pytest

from farm.export import dispatcher
from farm.export.c_expressions import c_expression
from farm.search.expression import Expression, UndefinedError
from farm.spec.folding import folded
from farm.targets.c.toolchain import compiler

BOX, KNOWN = {"M": (0, 40), "N": (1, 100_000)}, {"TILE": 8, "DOWN": -3, "HALF": 0.5, "WIDE": True, "MODE": "rows"}
INTEGERS = ["M", "M", "N", "N", "TILE", "DOWN", "WIDE", "0", "7", "(MODE == 'rows')"]
WHOLE = ["{} + {}", "{} - {}", "{} * {}", "{} // {}", "{} % {}", "min({}, {})", "max({}, {}, 3)", "ceil_div({}, {})"]
WHOLE += ["{} < {} <= {}", "{} != {}", "{} in ({}, 2)", "{} and {}", "{} or {}", "not {}", "{} if {} else {}", "-{}"]
BITS, REAL = ["{} & {}", "{} >> {}", "{} % 9 << {} % 5", "({} % 9 - 4) ** ({} % 4)"], ["{} / {}", "{} * HALF"]
WIDE = ["(65536 if M else 2) * 65536", "2147483647 + (M > 0)", "(N << 20) * N - 1"]
TOO_WIDE = ["N * N * N * N * N * N", "N * N * N << 40", "2**62 + N * N * N * 2**26"]  # at the greatest N


def random_text(generator, depth, may_be_real=True):
    if not depth:
        return generator.choice(INTEGERS)
    form = generator.choice(WHOLE + BITS + REAL * may_be_real)
    parts = (random_text(generator, depth - 1, may_be_real and form not in BITS) for _ in range(3))
    return f"({form.format(*parts)})"


def test_c_agrees_with_python(tmp_path):
    generator = random.Random(0)
    expressions = [Expression(random_text(generator, 2)) for _ in range(150)]
    expressions += map(Expression, [*WIDE, *TOO_WIDE])
    source = ["#include <stdint.h>", Path(dispatcher.__file__).with_name("arithmetic.jinja").read_text()]
    for at, each in enumerate(expressions):
        value = c_expression(folded(each, KNOWN, BOX), BOX)
        body = f"is_undefined = 0; double value = {value}; return is_undefined ? 0.125 : value;"
        source.append(f"double f{at}(int64_t shape_M, int64_t shape_N) {{ {body} }}")
    command = [*compiler(), "-w", "-shared", "-fPIC", "-x", "c", "-", "-o", tmp_path / "all.so", "-lm"]
    subprocess.run(command, input="\n".join(source), text=True, check=True)
    library = ctypes.CDLL(str(tmp_path / "all.so"))
    for (at, each), m, n in itertools.product(enumerate(expressions), (0, 3, 40), (1, 8, 4099)):
        (function := library[f"f{at}"]).restype = ctypes.c_double
        try:
            expected = each({**KNOWN, "M": m, "N": n})
        except UndefinedError:
            expected = 0.125
        expected = 0.125 if each.text in TOO_WIDE and expected >= 2**63 else expected
        assert function(ctypes.c_int64(m), ctypes.c_int64(n)) == pytest.approx(float(expected)), (each.text, m, n)

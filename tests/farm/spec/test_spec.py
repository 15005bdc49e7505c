"""Reading and checking specs, and the key that results are stored under."""

import codecs
import contextlib
import shutil

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from farm.records.errors import FarmError
from farm.spec.loading import load_kernel
from farm.tuning.session import checked_problems
from tests.support.project import DOUBLE_ARGS
from tests.support.rig import Rig

Y, X = DOUBLE_ARGS


def check(spec, shape=None):
    kernel = load_kernel(spec)
    return checked_problems(kernel, kernel.shapes(shape), on_this_machine=True)


BAD = [
    ({"entyr": "x"}, "unknown key 'entyr'; did you mean entry?"),
    ({"measure": {"timeout": 1}}, "measure: unknown key 'timeout'; did you mean timeout_s?"),
    ({"measure": {"flags": []}}, "move it above the first"),
    ({"params": {"constraints": ["1 > 0"]}}, "move it above the first"),
    ({"measure": {"timeout_s": 0}}, "measure.timeout_s: should be greater than 0"),
    ({"measure": {"cache": "tepid"}}, "measure.cache: should be 'warm' or 'cold'"),
    ({"entry": None}, "entry: this key is required"),
    ({"entry": "thrice"}, "do not mention 'thrice'"),
    ({"entry": "twice; rm"}, "not a function's name"),
    ({"target": "cude"}, "target: 'cude' is not a target of this release; did you mean cuda?"),
    ({"target": "cuda"}, "needs a [launch]"),
    ({"launch": {"grid": 1, "block": 1}}, "only cuda, ptx, opencl and metal"),
    ({"source": "gone.c"}, "gone.c does not exist"),
    ({"source": "/dev/zero"}, "not a regular file"),
    ({"flags": ["-Inowhere"]}, "nowhere does not exist"),
    ({"reference": "gone.py:f"}, "gone.py does not exist"),
    ({"reference": "reference.py"}, "FILE.py:FUNCTION"),
    ({"args": [Y, X | {"dtype": "flaot32"}]}, "args.x.dtype: 'flaot32' is not a dtype; did you mean float32?"),
    ({"args": [Y, X | {"dtype": "float"}]}, "write float32 or float64"),
    ({"args": [Y, X | {"file": "gone.npy"}]}, "args.x.file:"),
    ({"args": [Y, X | {"value": 1}]}, "either `shape`"),
    ({"args": [Y, X | {"fill": 1, "range": [0, 1], "dtype": "int8"}]}, "only one of fill and range"),
    ({"args": [Y, X | {"dtype": "uint8", "range": [0, 256]}]}, "256 does not fit uint8"),
    ({"args": [Y, Y]}, "two are named y"),
    ({"args": [X]}, "nothing to check"),
    ({"args": [Y, X | {"shape": ["M"]}]}, "args.x.shape: 'M' uses the unknown name M"),
    ({"args": [Y, X | {"shape": ["N / 3"]}]}, "divide with //"),
    ({"args": [Y, X | {"shape": ["N - N"]}]}, "is 0, not an integer of at least 1"),
    ({"args": [Y, X | {"shape": ["MICROSECONDS"]}]}, "uses the parameter MICROSECONDS"),
    ({"args": [Y, X | {"shape": ["N ** 5"]}]}, "args.x takes 3637 TiB"),
    ({"args": [Y, {"name": "n", "dtype": "int32", "value": "N ** 4"}]}, "does not fit int32"),
    ({"params": {"MICROSECONDS": []}}, "params.MICROSECONDS:"),
    ({"params": {"MICROSECONDS": [[1]]}}, "not a finite number, a boolean or a string"),
    ({"params": {"MICROSECONDS": ["1\n#include <x>"]}}, "must be one line"),
    ({"params": {"A B": [1]}}, "is not a name"),
    ({"params": {"N": [1]}}, "N is more than one of"),
    ({"shapes": [{"N": 1}, {"M": 1}]}, "one has N and another M"),
    ({"shapes": [{"N": "big"}]}, "shapes[0].N: should be a valid integer"),
    ({"constraints": ["MICROSECOND > 1"]}, "constraints[0]: 'MICROSECOND > 1' uses the unknown name"),
    ({"constraints": ["open('x')"]}, "calls open"),
    ({"constraints": ["9 ** 9 ** 9 ** 9 > 0"]}, "1024 bits"),
    ({"constraints": ["MICROSECONDS > N"]}, "constraints at N=1000: no config meets 'MICROSECONDS > N'"),
    ({"flops": "N / 0"}, "flops: 'N / 0' divides by zero"),
]


@pytest.mark.parametrize(("keys", "cause"), BAD, ids=[cause[:30] for _, cause in BAD])
def test_bad_input_names_the_file_and_the_cause(project, keys, cause):
    with pytest.raises(FarmError) as error:
        check(project.spec(**keys))
    assert "spec.toml: " in str(error.value)
    assert cause in str(error.value)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"name = ", "not valid TOML"),
        (b"\x7fELF\0\0\1", "binary, not a text file"),
        (b"a = " + b"[" * 5000, "nested too deeply"),
    ],
    ids=["cut", "binary", "deep"],
)
def test_a_file_that_is_no_spec(project, content, cause):
    with pytest.raises(FarmError, match=cause):
        load_kernel(project.write("spec.toml", content))


_scalars = st.one_of(st.integers(-5, 5), st.booleans(), st.sampled_from([0.5, "", "N", "x", "out", "1 +", "a.py:f"]))
_values = st.recursive(
    _scalars, lambda v: st.lists(v, max_size=2) | st.dictionaries(st.sampled_from("Nx"), v), max_leaves=4
)


@settings(max_examples=300, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.data())
def test_any_value_under_any_key_is_accepted_or_explained(project, data):
    top = "name target source entry reference flags flops shapes constraints params args launch measure macro_prefix"
    keys = data.draw(
        st.dictionaries(st.sampled_from(top.split()), _values, min_size=1, max_size=1)
        | st.dictionaries(
            st.sampled_from(["dtype", "shape", "value", "role", "fill", "range", "file"]), _values, max_size=2
        ).map(lambda changes: {"args": [Y, X | changes]})
    )
    with contextlib.suppress(FarmError):
        assert check(project.spec(**keys))


@pytest.mark.parametrize(
    "saved",
    [
        lambda text: codecs.BOM_UTF8 + text.encode(),
        lambda text: text.replace("\n", "\r\n").encode(),
        lambda text: text.encode("utf-16"),
    ],
    ids=["bom", "crlf", "utf-16"],
)
def test_files_as_editors_save_them_are_the_same_kernel(project, saved):
    clean = load_kernel(project.spec()).version
    for name in ("spec.toml", "paced.c"):
        project.write(name, saved((project.folder / name).read_text()))
    assert load_kernel(project.folder / "spec.toml").version == clean


def test_letter_case_does_not_matter(project):
    args = [Y | {"dtype": "Float32", "role": "OUT"}, X | {"dtype": "SINGLE"}]
    assert load_kernel(project.spec(target=None, Target="C", args=args)).version == load_kernel(project.spec()).version


def test_shapes_are_picked_or_given(project):
    kernel = load_kernel(project.spec(shapes=[{"N": 1, "M": 2}, {"N": 3, "M": 2}]))
    assert kernel.shapes({"N": 3}) == [{"N": 3, "M": 2}]
    assert kernel.shapes({"M": 5, "N": 7}) == [{"N": 7, "M": 5}]
    for shape, cause in (({"N": 7}, "lacks M"), ({"Q": 1}, "names Q")):
        with pytest.raises(FarmError, match=cause):
            kernel.shapes(shape)


class TestVersion:
    @pytest.fixture
    def version(self, project):
        project.write("own.c", '#include "inc/a.h"\nvoid twice(void);')
        project.write("inc/a.h", "#include <b.h>")
        project.write("lib/b.h", "// b")
        project.write("reference.py", "import sibling\nTABLE = 'table.txt'\n")
        project.write("table.txt", "")
        project.write("libs/libm2.a", "")
        project.write("sibling.py", "")
        np.save(project.folder / "x.npy", np.zeros(1000, np.float32))
        usual = {
            "flags": ["-Ilib", f"-L{project.folder}/libs", "-lm2"],
            "args": [Y, X | {"file": "x.npy"}],
            "params": {"A": [1]},
        }
        return lambda **keys: load_kernel(project.spec("own.c", **usual | keys)).version

    @pytest.mark.parametrize(
        "name", ["own.c", "inc/a.h", "lib/b.h", "reference.py", "sibling.py", "table.txt", "libs/libm2.a", "x.npy"]
    )
    def test_follows_every_file(self, project, version, name):
        before = version()
        project.write(name, (project.folder / name).read_bytes() + b"\n\n")
        assert version() != before

    @pytest.mark.parametrize(
        "keys",
        [
            {"flags": ["-Ilib", "-O1"]},
            {"measure": {"threads": 2}},
            {"measure": {"cache": "cold"}},
            {"measure": {"rtol": 0.5}},
            {"args": [Y | {"dtype": "float64"}, X | {"file": "x.npy"}]},
            {"reference": None},
            {"macro_prefix": "P_"},
        ],
    )
    def test_follows_what_decides_a_result(self, version, keys):
        assert version(**keys) != version()

    def test_ignores_a_file_that_the_reference_writes(self, project, version):
        project.write("sibling.py", "open('table.txt.log', 'a').write('called')")
        before = version()
        project.write("table.txt.log", "called")
        assert version() == before

    def test_ignores_what_only_chooses_among_results(self, project, version, tmp_path_factory):
        keys = {"params": {"A": [2, 1]}, "constraints": ["A < 2"], "shapes": [{"N": 5}], "measure": {"timeout_s": 1}}
        moved = shutil.copytree(project.folder, tmp_path_factory.mktemp("moved"), dirs_exist_ok=True)
        assert version(**keys) == version()
        shutil.copy(project.folder / "spec.toml", moved)
        assert load_kernel(moved / "spec.toml").version == version()


def test_headers_travel_from_wherever_they_are(project, tmp_path_factory):
    (far := tmp_path_factory.mktemp("far away") / "far.h").write_text("#define FAR 1\n")
    project.write("up.h", '#pragma once\n#include "src/own.h"\nenum { UP = 1 };\n')
    project.write("src/own.h", '#ifndef OWN\n#define OWN 1\n#include "../up.h"\n#endif\n')
    project.write("a/same.h", "#define A 1\n")
    project.write("b/same.h", "#define B 1\n")
    project.write("src/impl/two.h", "#define TWO 2\n")
    project.write("forced.h", "#define FORCED 1\n")
    project.write("extra.c", "float one(void) { return N / 1000; }\n")
    project.write(
        "src/own.c",
        f'''#include "../up.h"\n# include "own.h"\n#include "{far}"\n#include <same.h>\n#include "..\\b\\same.h"
        #include IMPL\n#include <math.h>\n#if 0\n#include "absent.h"\n#endif\nfloat one(void);
        void twice(float *y, float *x) {{
            for (int i = 0; i < N; i++) y[i] = TWO * x[i] * UP * OWN * FAR * A * B * FORCED * one() * fabs(SIGN);
        }}''',
    )
    flags = ["-I a", "-include", "forced.h", "extra.c", "-DSIGN=(0 - 1)"]
    with Rig(project.spec("src/own.c", flags=flags, params={"IMPL": ['"impl/two.h"']})) as rig:
        for name in ("src", "a", "b"):
            shutil.rmtree(project.folder / name)
        far.unlink()
        measurement = rig.trial()
    assert measurement.status == "ok", measurement.error


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ("def other(x): pass", "defines no function 'twice'"),
        ("def twice(x):\n    return 1 / 0", "reference.py, line 2: ZeroDivisionError"),
        ("def twice(wrong): pass", "called with the keywords x"),
        ("def twice(x): return x[:5]", "has the shape [5], but y has [1000]"),
        ("def twice(x): return {'z': x}", "a dict of ['y'], not the keys ['z']"),
        ("def twice(x): pass", "not NoneType"),
        ("def twice(x): return x * float('nan')", "all NaN"),
        ("import os\ndef twice(x): os.abort()", "reference: it died of SIGABRT"),
        ("import absent_module", "No module named 'absent_module'"),
    ],
)
def test_a_bad_reference_is_bad_input(project, body, cause):
    project.write("reference.py", body)
    with pytest.raises(FarmError) as error:
        Rig(project.spec())
    assert cause in str(error.value)


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        (np.zeros(7), "has the shape [7]"),
        (np.array([{}]), "cannot read"),
        (np.zeros(1000, complex), "holds complex128"),
    ],
)
def test_a_bad_data_file_is_bad_input(project, values, cause):
    np.save(project.folder / "x.npy", values)
    with pytest.raises(FarmError) as error:
        Rig(project.spec(args=[Y, X | {"file": "x.npy"}]))
    assert cause in str(error.value)

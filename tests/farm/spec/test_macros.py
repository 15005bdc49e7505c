"""A spec's names beside a source's own."""

import pytest

from farm.spec.loading import load_kernel
from tests.support.kernel_specs import own_kernel, own_spec
from tests.support.project import DOUBLE_ARGS
from tests.support.rig import Rig

LOOP = "{ for (int i = 0; i < N; i++) y[i] = 2 * x[i]; }"
WITH_N = [*DOUBLE_ARGS, {"name": "n", "dtype": "int32", "value": "N"}]
ONE_THREAD = {"grid": 1, "block": 1}


@pytest.mark.parametrize(
    "source",
    [
        f"void twice(float *y, const float *x, int N) {LOOP}",
        f"void twice(float *y, const float *x, const int\n  N /* a count */) {LOOP}",
        f"void twice(float *y, const float *x, int n) {{ int M, N, K; N = n; {LOOP} }}",
        """struct S { int N; };
        void twice(float *y, const float *x, int n) { struct S s = {n}; while (s.N--) y[s.N] = 2 * x[s.N]; }""",
        # Here the declaration does not count, and the macro is needed after all.
        f"void twice(float *y, const float *x,\n#ifdef DYNAMIC\nint N)\n#else\nint n)\n#endif\n{LOOP}",
        f"#ifndef N\nconst int N = 5;\n#endif\nvoid twice(float *y, const float *x, int n) {LOOP}",
        f'const char *s = "int N;"; // int N;\nvoid twice(float *y, const float *x, int n) {LOOP}',
    ],
)
def test_a_shape_variable_that_the_source_declares(project, source):
    with Rig(own_kernel(project, source, "2 * a['x']", args=WITH_N)) as rig:
        assert rig.trial().status == "ok"


TEMPLATES = """
template <int N, typename T> __global__ void twice_1(T *y, const T *x) LOOP
template <int N, typename T> __global__ void twice_2(T *y, const T *x) { *y = 0; }
""".replace("LOOP", LOOP)


def test_the_entry_depends_on_parameters_that_are_named_like_template_parameters(project):
    keys = {"entry": "twice_{KIND}<N, T>", "params": {"KIND": [1, 2], "T": ["float"]}, "launch": ONE_THREAD}
    spec = own_spec(project, TEMPLATES, "2 * a['x']", **keys)
    with Rig(spec, emulate="sm_80") as rig:
        assert [rig.trial(KIND=kind).status for kind in (1, 2)] == ["ok", "wrong_result"]
    assert load_kernel(spec).warnings == []


def test_a_string_parameter_chooses_the_entry(project):
    source = f"void first(float *y, const float *x) {LOOP}\nvoid second(float *y, const float *x) {{}}"
    with Rig(own_kernel(project, source, "2 * a['x']", entry="WHICH", params={"WHICH": ["first", "second"]})) as rig:
        assert [rig.trial(WHICH=each).status for each in ("first", "second")] == ["ok", "wrong_result"]


def test_a_parameter_replaces_the_value_of_a_constant(project):
    source = """constexpr int GAIN = 7;
    __global__ void twice(float *y, const float *x) { y[threadIdx.x] = GAIN * x[threadIdx.x]; }"""
    spec = own_spec(project, source, "2 * a['x']", params={"GAIN": [2, 3]}, launch={"grid": 1, "block": "N"})
    with Rig(spec, emulate="sm_80") as rig:
        assert [rig.trial(GAIN=gain).status for gain in (2, 3)] == ["ok", "wrong_result"]
    assert "the source defines GAIN; the spec's value takes the place" in load_kernel(spec).warnings[0]


def test_a_parameter_that_cannot_reach_the_source_gets_a_warning(project):
    spec = own_kernel(
        project, f"void launch(int tile);\nvoid twice(float *y, const float *x) {LOOP}", params={"tile": [1, 2]}
    )
    assert "the source declares tile itself" in load_kernel(spec).warnings[0]

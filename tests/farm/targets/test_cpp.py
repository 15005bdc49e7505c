"""C++ on the CPU, and C that needs a generated entry."""

import json
import os
import subprocess

import numpy as np
import pytest

import farm
from farm.records.measurement import Measurement
from tests.support import tools
from tests.support.kernel_specs import own_kernel
from tests.support.project import DOUBLE_ARGS, stored
from tests.support.rig import Rig

Y, X = DOUBLE_ARGS
LOOP = "for (int i = 0; i < N; i++) y[i] = 2 * x[i];"
COUNT = {"name": "n", "dtype": "int32", "value": "N"}
TWO = {"name": "a", "dtype": "float32", "value": 2}


def cpp_spec(project, source, **keys):
    return own_kernel(project, source, kernel="own.cpp", **keys)


def outcome(rig, **config):
    built = rig.build(**config)
    return built if isinstance(built, Measurement) else rig.check(built)


def require_ok(rig, **config):
    assert (result := outcome(rig, **config)).status == "ok", result.error


@pytest.fixture(params=["gcc", "clang"])
def compiler(request):
    tools.require({"gcc": "g++", "clang": "clang++"}[request.param])
    return {"CC": request.param, "CXX": ""}


ENTRIES = """
#define ADD(extra) for (int i = 0; i < n; i++) y[i] += x[i] * a + (extra)
enum class Size : int {};
struct Opaque;
void clear(float (&y)[N]) { for (float &each : y) each = 0; }
static void local(float *__restrict y, const float *x, float a, const int &n) noexcept { ADD(0); }
namespace outer { inline namespace v1 { inline float nested(float *y, float *x, float a, unsigned n) {
    for (unsigned i = 0; i < n; i++) y[i] += x[i] * a;
    return 0;
} } }
template <int STEP, class T> void instance(T *y, const T (&x)[N], T a, Size size) { int n = int(size); ADD(STEP - 8); }
template <class T, class I> void deduced(T *y, const T *x, T a, I n) { ADD(0); }
struct Kernel { static void run(float *y, const float *x, float a, int n, int more = 0) { ADD(more); } };
void overloaded(double *y, const double *x, float a, int n) { ADD(1); }
void overloaded(float *y, const float *x, int a, int n) { ADD(1); }
void overloaded(float *y, const float *x, float a, int n) { ADD(0); }
void by_enum(float *y, const float *x, float a, long n) { ADD(1); }
void by_enum(float *y, const float *x, float a, Size size) { int n = int(size); ADD(0); }
void by_array(double (&y)[N], const double (&x)[N], float a, int n) { ADD(1); }
void by_array(float (&y)[N], const float (&x)[N], float a, int n) { ADD(0); }
void opaque(void *to, const Opaque *from, float a, int n) {
    float *y = static_cast<float *>(to);
    const float *x = reinterpret_cast<const float *>(from);
    ADD(0);
}
void flagged(float *y, bool halves, const float *none) { for (int i = 0; i < N; i++) y[i] /= halves && !none ? 9 : 1; }
"""


def test_an_entry_may_be_any_function_that_cpp_can_name(project, compiler):
    entries = ["local", "outer::nested", "instance<WIDTH, float>", "deduced", "Kernel::run", "overloaded", "by_enum"]
    launches = [{"entry": each, "args": ["y", "x", "a", "n"]} for each in [*entries, "by_array", "opaque"]]
    launches = [{"entry": "clear", "args": ["y"]}, *launches, {"entry": "flagged", "args": ["y", "flag", "none"]}]
    args = [Y, X, TWO, COUNT, {"name": "flag", "dtype": "bool", "value": 1}, {"name": "none", "null": True}]
    keys = {"params": {"WIDTH": [8, 9]}, "flags": ["-std=c++11", "-Wall", "-Wextra", "-Werror"]}
    with Rig(cpp_spec(project, ENTRIES, entry=None, launches=launches, args=args, **keys), None, compiler) as rig:
        require_ok(rig)
        assert outcome(rig, WIDTH=9).status == "wrong_result"


MISFITS = {
    "few(float *, float *, float)": "few is declared as `void",
    "many(float *, float *, float, int, int)": "the spec passes it 4 args",
    "wide(float *, float *, float, long)": "parameter 4 of wide is `long",
    "value(float *, float, float, int)": "parameter 2 of value is `float`, but x is an array of 1000 float32",
    "pointer(float *, float *, float *, int)": "but a is a scalar of float32",
    "whole(float *, float *, int, int)": "parameter 3 of whole is `int`",
    "doubles(double *, float *, float, int)": "parameter 1 of doubles",
    "longer(float (&)[1001], float *, float, int)": "parameter 1 of longer",
    "both(float *, float *, int, int) {} void both(int)": "no one overload or instance of both",
}


def test_args_that_do_not_fit_the_signature_are_a_launch_error(project, compiler):
    source, names = "".join(f"void {each} {{}}\n" for each in MISFITS), [each.partition("(")[0] for each in MISFITS]
    spec = cpp_spec(project, source, entry="WHICH", params={"WHICH": names}, args=[Y, X, TWO, COUNT])
    with Rig(spec, None, compiler) as rig:
        for name, expected in zip(names, MISFITS.values(), strict=True):
            failure = rig.build(WHICH=name)
            assert (failure.status, expected in failure.error) == ("launch_error", True), failure.error


PROGRAM = """
#include <stdexcept>
struct Two { float value; Two() { static volatile float two = 2; value = two; } ~Two() { value = 0; } } two;
void elsewhere(float *);
extern int table[];
int unrelated(float *y) { elsewhere(y); return table[1]; }
extern "C" void twice(float *y, const float *x) {
    if (FAULT == 1) throw std::length_error("too long a row");
    if (FAULT == 2) unrelated(y);
    for (int i = 0; i < N; i++) y[i] = two.value * x[i];
}
int main() { return unrelated(nullptr); }
"""


def test_a_file_of_a_larger_program_tunes_as_it_is(project, compiler):
    with Rig(cpp_spec(project, PROGRAM, params={"FAULT": [0, 1, 2]}, flags=["-ffast-math -g"]), None, compiler) as rig:
        require_ok(rig)
        assert rig.build().launches[0].function == "twice"
        thrown, missing = outcome(rig, FAULT=1), outcome(rig, FAULT=2)
        assert (thrown.status, "too long a row" in thrown.error) == ("crash", True), thrown.error
        assert (missing.status, "elsewhere" in missing.error) == ("compile_error", True), missing.error


def test_a_c_entry_may_be_static_or_inline_or_beside_what_does_not_link(project):
    source = f"HOW void twice(float *y, float *x) {{ {LOOP} }}\n"
    # The linker has more to say of these than a message holds.
    others = "".join(
        f"void lacks{at}(void), other{at}(void);\nvoid other{at}(void) {{ lacks{at}(); }}\n" for at in range(200)
    )
    source += f"#if OTHER\n{others}#endif"
    params = {"HOW": ["static", "inline", "extern"], "OTHER": [0, 1]}
    with Rig(own_kernel(project, source, params=params)) as rig:
        for config in ({}, {"HOW": "inline"}, {"HOW": "extern", "OTHER": 1}):
            require_ok(rig, **config)
        assert sorted(rig.build(HOW="extern").files) == ["kernel.c", "kernel.so"]


@pytest.mark.parametrize("main", ["first.c", "second.cpp"])
def test_c_and_cpp_files_each_keep_their_language(project, main):
    tools.require("clang++")  # which refuses a flag for the other language
    project.write("first.c", "void first(float *restrict new, void *x) { float *y = x; new[0] = y[0] * N; }")
    source = "namespace { void second(float &y) { y *= 3; } }"
    project.write("second.cpp", source)
    project.write("own.py", "def f(x, **_):\n    return x[:1] * 3000\n")
    launches = [{"entry": "first"}, {"entry": "second", "args": ["y"]}]
    flags = [*{"first.c", "second.cpp"} - {main}, "-std=c++17", "-Werror", "-lm"]
    spec = project.spec(
        main, entry=None, launches=launches, flags=flags, reference="own.py:f", args=[Y | {"shape": [1]}, X]
    )
    with Rig(spec, None, {"CC": "clang", "CXX": ""}) as rig:
        require_ok(rig)


STRUCTS = """
typedef struct { float a, b; } Floats;
typedef struct { int n; float a; double b; } Mixed;
typedef struct { struct { double d; char c; } inner; short s; const float *x; float *none; } Large;
typedef struct { float a; float b __attribute__((aligned(8))); } Padded;
static void twice(Floats f, Mixed m, Large l, Padded p, double *y) {
    double all[] = {f.a, f.b, (double)m.n, m.a, m.b, l.inner.d, (double)l.inner.c, (double)l.s,
                    l.x[3], l.none ? 1. : 0., p.a, p.b};
    for (int i = 0; i < 12; i++) y[i] = all[i];
}
"""


@pytest.mark.parametrize("kernel", ["own.c", "own.cpp"])
def test_structs_are_passed_by_value(project, kernel):
    def fields(first, **dtypes):
        return [{"name": name, "dtype": dtype, "value": at} for at, (name, dtype) in enumerate(dtypes.items(), first)]

    inner = {"name": "inner", "fields": fields(6, d="float64", c="int8")}
    pointers = [X | {"fill": 9}, {"name": "none", "null": True}]
    args = [
        {"name": "f", "fields": fields(1, a="float32", b="float32")},
        {"name": "m", "fields": fields(3, n="int32", a="float32", b="float64")},
        {"name": "l", "fields": [inner, *fields(8, s="int16"), *pointers]},
        {"name": "p", "fields": [*fields(10, a="float32"), fields(11, b="float32")[0] | {"align": 8}]},
        Y | {"dtype": "float64", "shape": [12]},
    ]
    with Rig(own_kernel(project, STRUCTS, "[*range(1, 10), 0, 10, 11]", kernel, args=args)) as rig:
        require_ok(rig)


def test_the_statics_of_templates_are_each_builds_own(project):
    source = "template <class T> struct Once { static T get() { static volatile T it = K; return it; } };\n"
    source += "void twice(float *y, float *x) { for (int i = 0; i < N; i++) y[i] = x[i] * (Once<int>::get() - K + 2); }"
    with Rig(cpp_spec(project, source, params={"K": [1, 2]})) as rig:
        assert [each.status for each in rig.measure(rig.build(), rig.build(K=2))] == ["ok", "ok"]


def test_the_cpp_compiler_is_part_of_the_key_of_cpp_alone(project):
    tools.require("clang++")
    spec = cpp_spec(project, f"void twice(float *y, float *x) {{ {LOOP} }}")
    lacking = project.farm("tune", spec, env={"CXX": "no-such-compiler"}, status=2)
    assert "'no-such-compiler' that CXX names was not found" in lacking.stderr
    counts = []
    for name in ("g++", "clang++", "g++"):
        project.farm("tune", spec, env={"CXX": name})
        counts.append(stored(project, "SELECT count(*) FROM farm_tasks")[0][0])
    assert counts == [1, 2, 2]
    assert stored(project, "SELECT DISTINCT status FROM farm_trials") == [("ok",)]


# Each thread leaves a mark in the scratch array, which has room for just the threads that the config asks for.
TEAM = """
#include <omp.h>
typedef struct { const float *x; float gain; int n; } Job;
#ifdef __cplusplus
extern "C" {
#endif
void mark(int *marks) {
#pragma omp parallel
    marks[omp_get_thread_num()] += 1;
}
void finish(float *y, Job job, const int *marks, const float *bias, float step) {
    int is_whole = !bias && step == (float)STEP;
    for (int i = 0; i < TEAM; i++) is_whole &= marks[i] == 8;
    for (int i = 0; i < job.n; i++) y[i] = is_whole * job.gain * job.x[i];
}
#ifdef __cplusplus
}
#endif
"""
CALLER = """
#include <stdio.h>
#include "out/dispatch.h"
int main(void) {
    _Alignas(64) float x[64], y[64];
    for (int i = 0; i < 64; i++) x[i] = i;
    for (int n = 32; n <= 64; n += 32) {
        int status = twice_dispatch(n, y, x, 3);
        printf("%d %g\\n", status, y[n - 1]);
    }
}
"""
DIRECT_CALLER = """
void farm_entry(float *y, const float *x, float gain, int n, int *marks, const float *bias, float step);
int main(void) {
    _Alignas(64) float x[N] = {4}, y[N];
    _Alignas(64) int marks[2] = {7, 7};
    farm_entry(y, x, 3, N, marks, 0, 0.1f);
    return y[0];
}
"""
needs_two_cores = pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="needs two cores")


@needs_two_cores
@pytest.mark.parametrize("kernel", ["own.c", "own.cpp"])
def test_tunes_threads_and_exports_launches_with_scratch_a_struct_and_a_null_pointer(project, kernel):
    args = [
        Y,
        {"name": "job", "fields": [X, TWO | {"name": "gain"}, COUNT]},
        {"name": "marks", "dtype": "int32", "shape": ["TEAM"], "role": "scratch", "fill": 7},
        {"name": "bias", "null": True},
        {"name": "step", "dtype": "float32", "value": "STEP"},
    ]
    keys = {"launches": [{"entry": "mark", "args": ["marks"]}, {"entry": "finish"}], "entry": None, "args": args}
    keys |= {"params": {"TEAM": [1, 2, 4096], "STEP": [0.1]}, "measure": {"threads": "TEAM"}}
    spec = own_kernel(project, TEAM, "2 * a['job']['x']", kernel, shapes=[{"N": 32}, {"N": 64}], **keys)
    project.farm("tune", spec)
    trials = project.json("trials", "twice")
    assert {(each["config"]["TEAM"], each["status"]) for each in trials} == {(1, "ok"), (2, "ok")}
    with Rig(spec) as rig:  # side by side, as finalists are
        assert [each.status for each in rig.measure(rig.build(TEAM=2), rig.build(TEAM=1))] == ["ok", "ok"]
    project.farm("export", "twice", "--to", "out")
    x = np.arange(64, dtype=np.float32)
    for n in (32, 64):
        np.testing.assert_array_equal(farm.load(project.folder / "out")(x[:n]), 2 * x[:n])
    project.write("caller.c", CALLER)
    command = "cc caller.c out/dispatch.c -o caller -pthread -ldl -lm && OMP_NUM_THREADS=5 ./caller"
    assert subprocess.check_output(command, shell=True, cwd=project.folder, text=True) == "0 93\n0 189\n"

    manifest = json.loads((one := project.folder / "out" / "0").joinpath("kernel.json").read_text())
    assert manifest["assumes"]["threads"] == manifest["config"]["TEAM"]
    (one / "kernel.so").unlink()
    subprocess.run(manifest["build_command"], shell=True, cwd=one, check=True)
    n = manifest["shape"]["N"]
    np.testing.assert_array_equal(farm.load(one)(x[:n], 5, n, 0.1), 5 * x[:n])
    project.write("direct.c", DIRECT_CALLER)
    command = f"cc -DN={n} direct.c out/0/kernel.so -o direct && OMP_NUM_THREADS=5 ./direct"
    assert subprocess.run(command, shell=True, cwd=project.folder).returncode == 12


@needs_two_cores
@pytest.mark.parametrize(("linkage", "name"), [('extern "C"', "twice"), ('extern "C" int other();', "farm_entry")])
def test_a_cpp_library_sets_its_own_threads_under_the_name_that_it_exports(project, linkage, name):
    source = f"{linkage} void twice(int *y) {{ *y = 0;\n#pragma omp parallel\n__sync_fetch_and_add(y, 1); }}"
    args = [{"name": "y", "dtype": "int32", "shape": [1], "role": "out"}]
    with Rig(cpp_spec(project, source, reference="[2]", args=args, measure={"threads": 2})) as rig:
        build = rig.build()
    assert build.launches[0].function == name
    project.write("kernel.so", build.files["kernel.so"])
    project.write("caller.c", f"void {name}(int *);\nint main(void) {{ int y; {name}(&y); return y; }}")
    command = "cc caller.c ./kernel.so -o caller && OMP_NUM_THREADS=5 ./caller"
    assert subprocess.run(command, shell=True, cwd=project.folder).returncode == 2

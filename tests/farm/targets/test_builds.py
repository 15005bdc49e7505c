"""What a C build does with the spec's macros, what it reads, and what its library does to its caller."""

import subprocess
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from farm.spec.loading import load_kernel
from farm.workers.building.macros import overridden
from tests.support import tools
from tests.support.project import DOUBLE_ARGS
from tests.support.rig import Rig

LINES = [
    "#define STEP 1",
    "  #  define STEP (2 + \\\n 3) // and more",
    "#define STEP 4 /* a comment that\n goes on */ + 5",
    "#undef STEP\n#define STEP 6",
    "#ifndef STEP\n#define STEP 7\n#endif",
    "/*\n#define STEP 9 */",
    "#define STEPS 10",
    'char text[] = "/*";',
    "// it's /*",
    "at __LINE__ STEP",
]


@settings(max_examples=40)
@given(st.lists(st.sampled_from(LINES), max_size=8))
def test_the_specs_value_holds_at_every_line_and_lines_keep_their_numbers(lines):
    tools.require("gcc")

    def uses(text):
        output = subprocess.run(
            ["gcc", "-E", "-P", "-DSTEP=8", "-"], input=text, capture_output=True, check=True
        ).stdout
        return [line.split()[1:] for line in output.splitlines() if line.startswith(b"at ")]

    text = "\n".join([*lines, LINES[-1], ""]).encode()
    assert uses(overridden(text, {"STEP": 8})) == [[line, b"8"] for line, *_ in uses(text)]


STEPPED = "void twice(float *y, const float *x) { for (int i = 0; i < N; i++) y[i] = x[i] * STEP / 4; }"


def test_a_redefined_parameter_and_one_that_nothing_mentions_are_named(project):
    project.write("own.c", f"#ifndef N\n#define N 1\n#endif\n#define STEP 1 /* SETP */\n{STEPPED}")
    path = project.spec("own.c", params={"STEP": [8], "SETP": [1]}, flags=["-Werror"])
    defined, unused = load_kernel(path).warnings
    assert ("own.c:4 defines STEP" in defined, "SETP occurs in neither" in unused) == (True, True)
    with Rig(path) as rig:
        assert rig.trial().status == "ok"


@pytest.mark.parametrize("variable", ["CPATH", "C_INCLUDE_PATH"])
def test_a_header_of_the_nodes_may_not_redefine_a_parameter(project, variable):
    header = project.write("my headers/steps.h", "#ifdef NEVER\n#define N 1\n#endif\n#undef STEP\n#define STEP 8\n")
    project.write("own.c", f"#include <steps.h>\n{STEPPED}")
    with Rig(project.spec("own.c", params={"STEP": [8, 4]}), environment={variable: str(header.parent)}) as rig:
        assert rig.trial().status == "ok"
        assert rig.trial(STEP=4).error.startswith(f"{header}:5: error: redefines STEP")


@pytest.mark.parametrize("compiler", ["gcc", "clang"])
def test_the_cache_serves_no_build_whose_header_or_library_has_changed(project, compiler):
    tools.require(compiler, "ar")

    def library(value):
        project.write("lib/gain.c", f"int gain(void) {{ return {value}; }}")
        subprocess.run(
            f"{compiler} -c -fPIC gain.c && ar rc libgain.a gain.o", shell=True, cwd=folder / "lib", check=True
        )

    folder = project.folder
    project.write("second/step.h", '#include "inner.h"\n')
    project.write("second/inner.h", "#define FACTOR 4\n")
    project.write("other.c", "#include <step.h>\nint gain(void);\nint step(void) { return FACTOR * gain(); }")
    project.write("own.c", f"int step(void);\n#define STEP step()\n{STEPPED}")
    project.write("flags.txt", "other.c\r\n-lgain")
    library(2)
    environment = {"CC": compiler, "CPATH": f"{folder}/first:{folder}/second", "LIBRARY_PATH": f"{folder}/lib"}
    with Rig(project.spec("own.c", flags=["@flags.txt"]), environment=environment) as rig:
        assert rig.trial().status == "ok"
        project.write("second/inner.h", "#define FACTOR 8\n")
        assert rig.trial().status == "wrong_result"
        library(1)
        assert rig.trial().status == "ok"
        project.write("first/step.h", "#define FACTOR 1\n")
        assert rig.trial().status == "wrong_result"


TEAM = """#include <omp.h>
#define JOIN(a, b) a##b
int ENTRY(float *y, const float *x) {
    int team = 0;
#pragma omp parallel reduction(+ : team)
    team += 1;
    for (int i = 0; i < N; i++) y[i] = 2 * x[i];
    return team;
}"""
CALLER = """
import ctypes, sys
library, y = ctypes.CDLL("./kernel.so"), (ctypes.c_float * 1000)()
tiny = float("1e-310")
print(library[sys.argv[1]](y, y), library.omp_get_max_threads(), tiny * 2 > 0)
"""


@pytest.mark.parametrize(
    ("compiler", "entry", "written"),
    [("gcc", "reduction", "reduction"), ("gcc", "twice", "JOIN(twi, ce)"), ("clang", "twice", "twice")],
)
def test_a_library_keeps_its_threads_and_leaves_its_callers_state_alone(project, compiler, entry, written):
    tools.require(compiler)
    project.write("own.c", TEAM.replace("ENTRY", written))
    with Rig(
        project.spec("own.c", entry=entry, flags=["-ffast-math"], args=DOUBLE_ARGS), environment={"CC": compiler}
    ) as rig:
        if "without OpenMP" in rig.model.toolchain:
            tools.lacking(f"needs OpenMP for {compiler}")
        project.write("kernel.so", rig.build().files["kernel.so"])
    done = project.farm("-c", CALLER, entry, program=[sys.executable], env={"OMP_NUM_THREADS": "5"})
    assert done.stdout == "1 5 True\n"

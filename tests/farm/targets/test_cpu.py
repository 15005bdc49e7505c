"""The C toolchain and the CPU runner."""

import concurrent.futures
import os
import signal
import time

import numpy as np
import psutil
import pytest

from farm.records.job import SamplingPlan
from farm.targets.c import toolchain as c_toolchain
from ptxopt.file_cache import FileCache
from tests.support import tools
from tests.support.kernel_specs import faulty_spec, own_kernel
from tests.support.project import DOUBLE_ARGS, matching, named, wait_until
from tests.support.rig import Rig

SCALARS = {"int8": "signed char", "uint16": "unsigned short", "int64": "long", "bool": "_Bool", "float32": "float"}
SCALARS |= {"float64": "double", "int32": "int", "uint8": "unsigned char", "uint64": "unsigned long"}


@pytest.mark.parametrize("compiler", ["gcc", "clang"])
def test_times_a_kernel_of_known_length(project, compiler):
    tools.require(compiler)
    with Rig(project.spec(), environment={"CC": compiler}) as rig:
        assert compiler in rig.model.toolchain
        for microseconds in (20, 3000):
            assert microseconds <= 1000 * min(rig.trial(MICROSECONDS=microseconds).samples_ms) < 1.5 * microseconds


def test_passes_scalars_of_every_kind_beyond_the_registers(project):
    scalars = [(f"s{index}", dtype) for index, dtype in enumerate([*SCALARS] * 3)]
    args = [{"name": name, "dtype": dtype, "value": 1 if dtype == "bool" else name[1:]} for name, dtype in scalars]
    signature = ", ".join(f"{SCALARS[dtype]} {name}" for name, dtype in scalars)
    source = f"void twice({signature}, double *y) {{ {' '.join(f'*y++ = {name};' for name, _ in scalars)} }}"
    output = {"name": "y", "dtype": "float64", "shape": [len(scalars)], "role": "out"}
    with Rig(own_kernel(project, source, "[float(v) for v in a.values()]", args=[*args, output])) as rig:
        assert rig.trial().status == "ok"


@pytest.mark.parametrize("cache", ["warm", "cold"])
def test_an_inout_argument_is_restored_before_every_call(project, cache):
    source = (
        "void abort(void);\nvoid twice(int *y) { for (int i = 0; i < N; i++) { if (y[i] > 9) abort(); y[i] += 10; } }"
    )
    args = [{"name": "y", "dtype": "int32", "shape": ["N"], "role": "inout", "range": [0, 9]}]
    with Rig(own_kernel(project, source, "a['y'] + 10", args=args, measure={"cache": cache})) as rig:
        assert rig.trial().status == "ok"


def test_cold_means_that_every_load_misses(project):
    np.save(project.folder / "chain.npy", (np.arange(4096, dtype=np.int32) // 16 * 37 + 11) % 256 * 16)
    source = "void twice(int *y, const int *x) { int at = 0; for (int i = 0; i < 64; i++) at = x[at]; *y = at; }"
    args = [
        {"name": "y", "dtype": "int32", "shape": [1], "role": "out"},
        {"name": "x", "dtype": "int32", "shape": [4096], "file": "chain.npy"},
    ]
    times = {}
    for cache in ("warm", "cold"):
        project.write("own.c", source)
        with Rig(project.spec("own.c", reference=None, args=args, measure={"cache": cache})) as rig:
            times[cache] = min(rig.trial().samples_ms)
    assert times["cold"] > 3 * times["warm"]  # memory is some 50 times further away than L1


@pytest.mark.parametrize("threads", [1, 2])
def test_openmp_gets_just_the_threads_that_the_spec_allows(project, threads):
    if threads > len(os.sched_getaffinity(0)):
        pytest.skip("needs two cores")
    source = "void twice(int *y) { *y = 0;\n#pragma omp parallel\n__sync_fetch_and_add(y, 1); }"
    args = [{"name": "y", "dtype": "int32", "shape": [1], "role": "out"}]
    with Rig(own_kernel(project, source, f"[{threads}]", args=args, measure={"threads": threads})) as rig:
        assert rig.trial().status == "ok"


def test_an_entry_that_libc_also_has_is_the_kernels_own_or_missing(project):
    source = (
        "#if HIDDEN == 1\nstatic\n#endif\n#if HIDDEN < 2\n"
        "void sync(float *y, float *x) { for (int i = 0; i < N; i++) y[i] = 2 * x[i]; }\n#endif"
    )
    with Rig(own_kernel(project, source, entry="sync", params={"HIDDEN": [0, 1, 2]})) as rig:
        assert rig.trial().status == rig.trial(HIDDEN=1).status == "ok"
        assert rig.trial(HIDDEN=2).status == "compile_error"


def test_configs_that_compile_alike_have_one_code(project):
    params = {"MICROSECONDS": [1, 2], "UNUSED": [0, 1]}
    with Rig(project.spec(params=params, flags=["-g3"], args=DOUBLE_ARGS)) as rig:
        assert rig.build().code == rig.build(UNUSED=1).code != rig.build(MICROSECONDS=2).code


def test_builds_are_cached_by_content(project, monkeypatch):
    monkeypatch.setenv("FARM_CACHE", str(project.folder / "cache"))
    log = project.folder / "compiles"
    project.write("cc", f'#!/bin/sh\necho "$*" >> {log}\nexec {c_toolchain.compiler()[0]} "$@"\n').chmod(0o755)

    def compiles(**config):
        with Rig(project.spec(), environment={"CC": str(project.folder / "cc")}) as rig:
            log.write_text("")
            assert rig.trial(**config).status == "ok"
        return log.read_text().count("kernel.c")

    assert [compiles(), compiles(), compiles(MICROSECONDS=300)] == [1, 0, 1]
    for entry in (project.folder / "cache" / "builds").iterdir():
        entry.write_bytes(entry.read_bytes()[:-9])
    assert [compiles(), compiles()] == [1, 0]
    FileCache(project.folder / "cache").prune(limit_bytes=0)
    assert compiles() == 1


def running(project, *names):
    return named(project.processes(), *names)


def test_builds_pause_while_any_farm_times_on_the_cpu(project):
    hanging = project.spec(
        "faulty.c", "hanging.toml", params={"FAULT": ["compiler_hangs"]}, measure={"build_timeout_s": 2}
    )
    with (
        Rig(hanging, environment=project.env) as builder,
        Rig(project.spec()) as timer,
        concurrent.futures.ThreadPoolExecutor() as threads,
    ):
        slow = timer.build(MICROSECONDS=100_000)
        building = threads.submit(builder.build)
        (assembler,) = wait_until(lambda: running(project, "as", "x86_64-linux-gnu-as"), 10)
        timing = threads.submit(timer.measure, slow, plan=SamplingPlan(25, 25, 1e9, 0))
        wait_until(lambda: assembler.status() == psutil.STATUS_STOPPED, 10)
        spent = assembler.cpu_times()
        time.sleep(1)
        assert assembler.cpu_times() == spent
        assert timing.result()[0].status == "ok"
        assert not building.done()  # the pause, which outlasted its deadline, is not held against it
        assert building.result().status == "timeout"


def test_a_device_serves_one_job_at_a_time_even_for_two_farms(project):
    marker = project.folder / "busy"
    source = f"""#include <stdlib.h>\n#include <sys/stat.h>\n#include <unistd.h>
        void twice(float *y, float *x) {{
            if (mkdir("{marker}", 0700)) abort();
            usleep(20000);
            for (int i = 0; i < N; i++) y[i] = 2 * x[i];
            rmdir("{marker}");
        }}"""
    spec = own_kernel(project, source)
    with Rig(spec) as one, Rig(spec) as other, concurrent.futures.ThreadPoolExecutor() as threads:
        assert [each.status for each in threads.map(lambda rig: rig.trial(), [one, other])] == ["ok", "ok"]


def test_a_candidate_that_is_killed_from_outside_is_run_again(project):
    with Rig(project.spec(), environment=project.env) as rig, concurrent.futures.ThreadPoolExecutor() as threads:
        build, before = rig.build(MICROSECONDS=200_000), project.processes()
        measuring = threads.submit(rig.measure, build)
        (child,) = wait_until(lambda: set(project.processes()) - set(before), 10)
        child.send_signal(signal.SIGKILL)
        assert measuring.result()[0].status == "ok"


def test_a_fork_server_that_is_killed_takes_the_compiler_with_it(project):
    with Rig(faulty_spec(project), environment=project.env) as rig, concurrent.futures.ThreadPoolExecutor() as threads:
        building = threads.submit(rig.build, FAULT="compiler_hangs")
        (assembler,) = wait_until(lambda: running(project, "as", "x86_64-linux-gnu-as"), 10)
        matching(project.processes(), lambda process: process.ppid() == os.getpid())[0].kill()
        wait_until(lambda: not matching([assembler], lambda each: each.status() != psutil.STATUS_ZOMBIE), 2)
        assert "fork server" in str(building.exception())
        assert rig.trial().status == "ok"


def test_a_tolerance_for_floats_does_not_loosen_an_index(project):
    args = [
        {"name": name, "dtype": dtype, "shape": [1], "role": "out"}
        for name, dtype in (("y", "float32"), ("at", "int32"))
    ]
    source = "void twice(float *y, int *at) { *y = 1.0001f; *at = 100000 + OFF; }"
    keys = {"args": args, "params": {"OFF": [0, 1]}, "measure": {"rtol": 1e-3}}
    with Rig(own_kernel(project, source, "{'y': [1], 'at': [100000]}", **keys)) as rig:
        assert (rig.trial().status, rig.trial(OFF=1).status) == ("ok", "wrong_result")

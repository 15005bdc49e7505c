"""Kernel Tuner's caches, T4 results and T1 inputs."""

import gzip
import json
import tomllib

import jsonschema
import pytest
from hypothesis import given
from hypothesis import strategies as st
from kernel_tuner.file_utils import output_file_schema

from farm.db.database import Database
from farm.db.location import Location
from farm.db.run_storage import RunStorage
from farm.formats.t1.values import values_of
from farm.formats.tables.reading import read_tables
from farm.records.candidate import Candidate
from farm.records.device import Device, DeviceType
from farm.records.errors import FarmError
from farm.records.measurement import STATUSES, Measurement, Trial
from farm.records.task import Task
from farm.search.expression import ExpressionError
from tests.support.project import ROOT

SHARED = ROOT.parent / "shared"
published = pytest.mark.skipif(not SHARED.exists(), reason="the published files are not part of the repository")

OUTCOMES = [
    ({"time": 1.5, "times": [1.0, 9.0, float("nan")]}, "ok", 1.5),
    ({"time": "CompilationFailedConfig"}, "compile_error", None),
    ({"__error__": "RuntimeFailedConfig"}, "launch_error", None),
    ({"time": 1e20}, "launch_error", None),
    ({"time": 25e-3, "note": '\N{SKULL} "}', "checked": True}, "ok", 0.025),
]
CACHE = {
    "device_name": "GPU",
    "kernel_name": "add",
    "problem_size": [64, "n"],
    "tune_params_keys": ["x", "rate"],
    "cache": {str(x): {"x": x, "rate": 0.5, **outcome} for x, (outcome, _, _) in enumerate(OUTCOMES)},
}


def t4(results, **head):
    usual = {"configuration": {"x": 1}, "times": {}, "invalidity": "correct", "correctness": 1}
    return json.dumps({"results": [usual | each for each in results], **head})


def timed(value, unit=""):
    return {
        "measurements": [{"name": "energy", "value": 7, "unit": "J"}, {"name": "time", "value": value, "unit": unit}]
    }


@pytest.mark.parametrize("sort_keys", [False, True])
def test_a_cache(project, sort_keys):
    cache = CACHE | {"cache": CACHE["cache"] | {"9": {"x": 9, "rate": 1, "time": "InvalidConfig"}}}
    (table,) = read_tables(project.write("c.json", json.dumps(cache, sort_keys=sort_keys)))
    assert (table.kernel, table.device, table.shape) == ("add", "GPU", {"problem_size_x": 64})
    assert [(row.status, row.time_ms) for row in table.rows] == [outcome[1:] for outcome in OUTCOMES]
    assert table.rows[4].candidate.config == {"x": 4, "rate": 0.5}


@pytest.mark.parametrize("indent", [None, 2])
def test_a_cache_that_is_cut_anywhere_gives_its_whole_entries(project, indent):
    text = json.dumps(CACHE, indent=indent)
    (whole,) = read_tables(project.write("c.json", text))
    ends = [at + 1 for at in range(len(text)) if text[at] == "}" and text[at - 2 : at] != '\\"'][: len(OUTCOMES)]
    for length in range(1, len(text)):
        path, warnings = project.write("c.json", text[:length]), []
        if length < ends[0]:
            with pytest.raises(FarmError, match="cut off before its first result"):
                read_tables(path)
        else:
            assert read_tables(path, warn=warnings.append)[0].rows == whole.rows[: sum(end <= length for end in ends)]
            assert "is cut off" in warnings[0]
    assert read_tables(project.write("c.json.gz", gzip.compress(text.encode(), 0)[:-30]))[0].rows == whole.rows[:4]


def test_t4s_units_and_failures(project):
    results = [timed(2), timed(3, "miliseconds"), timed([1, 3], "us"), {"times": {"runtimes": [4, 6]}}]
    results += [timed("CompilationFailedConfig"), timed(1) | {"correctness": 0}, {"invalidity": "timeout"}]
    (table,) = read_tables(
        project.write("t.json", t4([*results, {"invalidity": "constraints"}], metadata={"TimeUnit": "Seconds"}))
    )
    assert [row.time_ms or row.status for row in table.rows] == [
        2000,
        3,
        0.002,
        5000,
        "compile_error",
        "wrong_result",
        "timeout",
    ]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (json.dumps(CACHE).replace('"x": 1,', '"x": 1,,'), "not valid JSON: line 1"),
        (json.dumps(CACHE) + "{}", "more after its end"),
        (json.dumps(CACHE).replace('"x": 4,', ""), "result '4': it lacks the parameter x"),
        (json.dumps(CACHE).replace("1.5", "-1"), "result '0': its time is '-1'"),
        (json.dumps(CACHE).replace("1.5", '"fast"'), "neither a number nor a failure"),
        (t4([timed(1), timed(1, "furlongs")]), "number 2: 'furlongs' is not a unit"),
        (t4([{"invalidity": "odd"}]), "its invalidity is 'odd'"),
        (t4([]), "holds no results"),
        ('{"results": ' + "[" * 100_000, "nested too deeply"),
        ('{"weights": [1]}', "neither the key"),
        ('{"ConfigurationSpace": {}}', "farm convert"),
        ('{"version_number": "1.0", "tunable_parameters": [], "data": []}', "store_results"),
        ('{"kernel_family": "xgemm", "results": [{"time": 1}]}', "CLBlast"),
    ],
    ids=lambda value: value[-30:],
)
def test_a_corrupt_or_unknown_file_imports_nothing(project, farm_here, content, cause):
    assert cause in farm_here(
        "import", project.write("a.json", json.dumps(CACHE)), project.write("b.json", content), status=2
    )
    assert farm_here("trials") == []


def test_t4_as_ktt_writes_it(project):
    config = {"B": "64", "RATE": "0.500000", "ON": "true", "SHIFT": "-2", "NAME": "007", "TYPE": "float"}
    objective = {"objectives": ["Elapsed"], "measurements": [{"name": "Elapsed", "value": 5, "unit": "Seconds"}]}
    energy = {"objectives": ["energy"], "measurements": timed(0)["measurements"][:1], "times": {"runtimes": ["4"]}}
    results = [each | {"configuration": config} for each in (timed(500), objective, energy, {"correctness": "0"})]
    (table,) = read_tables(project.write("t.json", t4(results, metadata={"device": "GPU 7", "timeunit": "us"})))
    assert table.device == "GPU 7"
    assert table.rows[0].candidate.config == config | {"B": 64, "RATE": 0.5, "ON": True, "SHIFT": -2}
    assert [row.time_ms or row.status for row in table.rows] == [0.5, 5000, 0.004, "wrong_result"]


def test_ktts_own_json(project):
    results = [
        {"KernelName": "add", "Status": status, "TotalDuration": 250.0, "Configuration": [{"Name": "B", "Value": at}]}
        for at, status in enumerate(["Ok", "ValidationFailed", "CompilationFailed", "DeviceLimitsExceeded"])
    ]
    document = {"Metadata": {"Device": "GPU 7", "TimeUnit": "Microseconds"}, "Results": results}
    (table,) = read_tables(project.write("t.json", json.dumps(document)))
    assert (table.kernel, table.device, table.winner.candidate.config) == ("add", "GPU 7", {"B": 0})
    assert [row.time_ms or row.status for row in table.rows] == [0.25, "wrong_result", "compile_error", "launch_error"]


def test_empty_entries_of_a_t1_file_change_nothing(project, farm_here):
    def converted(name, empty):
        values = ["32", "64", *empty] if empty else "[32, 64]"
        space = {"TuningParameters": [{"Name": "bx", "Type": "uint", "Values": values}, *empty]}
        space["Conditions"] = [*empty, *({"Expression": each, "Parameters": ["bx"]} for each in ["bx > 1", *empty])]
        kernel = {"Language": "CUDA", "KernelName": "f", "KernelFile": "k.cu", "LocalSize": {"X": "bx"}}
        kernel |= {"CompilerOptions": empty, "GridDivX": empty, "ProblemSize": [256, *empty], "Arguments": empty}
        kernel["LocalSize"] |= {"Y": ""} if empty else {}
        project.write("t1.json", json.dumps({"ConfigurationSpace": space, "KernelSpecification": kernel}))
        farm_here("convert", "t1.json", "--to", name)
        return tomllib.loads((project.folder / name).read_text())

    assert converted("a.toml", ["", " ", None, {}]) == converted("b.toml", [])


@pytest.mark.parametrize(
    ("content", "kind"),
    [(json.dumps(CACHE), "a Kernel Tuner cache"), (t4([]), "a file of results"), ("A,time_ms,status\n", "a table")],
    ids=["cache", "t4", "table"],
)
def test_convert_says_what_it_was_given(project, farm_here, content, kind):
    assert f"it is {kind}" in farm_here("convert", project.write("f", content), "--to", "s.toml", status=2)


def test_trials_as_t4_pass_the_schema_and_come_back(project, farm_here):
    with Database(Location.parse("farm.db"), writable=True) as database:
        storage = RunStorage(database, "k", "auto", 0, {})
        for kind, size, version in (("cuda", 8, "old"), ("cuda", 8, "v"), ("cuda", 9, "v"), ("emulator", 8, "v")):
            device = Device(kind, kind, "sm_90", "", 1, {}, is_simulated=kind == "emulator")
            measurements = [Measurement(status, (1.0, 2.0, 9.0) * (status == "ok")) for status in STATUSES]
            candidates = [Candidate.of({"X": x, "Y": "a"}, ("vec_ld",) * (x % 2)) for x in range(6)]
            trials = [
                Trial(c, "search", m, evidence=device.evidence) for c, m in zip(candidates, measurements, strict=True)
            ]
            storage.commit(
                storage.open_task(Task("k", version, "cuda", {"N": size}, DeviceType(device, ""), {})), trials
            )
    jsonschema.validate(written := farm_here("trials", "--t4"), output_file_schema("results")[1])
    assert written["results"][18]["measurements"] == [{"name": "estimated_time", "value": 2.0, "unit": "ms"}]
    farm_here("import", project.write("t.json", json.dumps(written)), "--db", "other.db")

    def gist(trials):
        return [
            [each[key] for key in "kernel shape device config transforms status time_ms".split()] for each in trials
        ]

    assert gist(farm_here("trials", "--db", "other.db")) == gist(farm_here("trials"))[6:18]


@published
def test_the_published_formats_agree():
    paths = ["formats/kernel-tuner-cache/convolution_A100.json.gz", "formats/t4/convolution_A100.json.gz"]
    (cache,), (results,) = (read_tables(SHARED / path) for path in paths)
    with gzip.open(SHARED / paths[0]) as file:
        times = [
            each["time"] if isinstance(each["time"], float) else None for each in json.load(file)["cache"].values()
        ]
    assert (cache.rows, [row.time_ms for row in cache.rows]) == (results.rows, times)


NUMBER = st.integers(-4, 12).map(str)
LISTS = st.recursive(
    st.lists(NUMBER, max_size=3).map(lambda items: f"[{', '.join(items)}]")
    | st.builds("list(range({}, {}))".format, NUMBER, NUMBER),
    lambda inner: (
        st.builds("{} + {}".format, inner, inner)
        | st.builds(
            "[{} for i in {} if i % 3 != {}]".format, st.sampled_from(["2 ** i", "16 * i", "i // 2"]), inner, NUMBER
        )
        | st.builds("[i * j for i in {} for j in range(int(min(i, 3)))]".format, inner)
    ),
    max_leaves=3,
)


@given(LISTS)
def test_values_are_what_python_makes_of_them(text):
    try:
        found = values_of(text)
    except ExpressionError as error:
        assert "1024 bits" in str(error)
    else:
        assert found == eval(text)


@pytest.mark.parametrize(
    "text",
    [
        "__import__('os').mkdir('ran')",
        "[open('ran', 'w')]",
        "[i.real for i in [1]]",
        "range(10 ** 12)",
        "[9 ** 9 ** 9]",
        "['a' * 10 ** 12]",
        "[0 for a in range(9999) for b in range(9999) for c in range(9999) if 0]",
        "[" * 5000,
    ],
    ids=lambda text: text[:20],
)
def test_values_run_no_code_and_end_soon(project, farm_here, text):
    document = {"ConfigurationSpace": {"TuningParameters": [{"Name": "x", "Values": text}]}, "KernelSpecification": {}}
    assert "the Values of x" in farm_here(
        "convert", project.write("t1.json", json.dumps(document)), "--to", "s.toml", status=2
    )
    assert [path.name for path in project.folder.iterdir()] == ["t1.json"]


def test_a_t1_file_becomes_a_spec_that_runs(project, farm_here):
    project.write("k.cu", "__global__ void f(float *y, float a) { y[blockIdx.x * bx + threadIdx.x] = a; }")
    space = {
        "TuningParameters": [{"Name": "bx", "Type": "int", "Values": "[2 ** i for i in range(4, 8)]", "Default": 64}],
        "Conditions": [{"Expression": "bx <= ProblemSize[0]"}, {"Expression": "open('ran', 'w')"}],
    }
    arguments = [
        {"Name": "y", "Type": "float", "MemoryType": "Vector", "AccessType": "WriteOnly", "Size": "ProblemSize[0]"},
        {"Name": "a", "Type": "float", "MemoryType": "Scalar", "FillValue": 0.5},
    ]
    kernel = {"Language": "CUDA", "KernelName": "f", "KernelFile": "k.cu", "ProblemSize": [256], "Arguments": arguments}
    kernel |= {"LocalSize": {"X": "bx"}, "GlobalSize": {"X": "1"}, "Profiling": True}
    project.write("t1.json", json.dumps({"ConfigurationSpace": space, "KernelSpecification": kernel, "Budget": [1]}))
    notes = "\n".join(farm_here("convert", "t1.json", "--to", "s.toml")["notes"])
    assert all(
        f"not carried over: {what}" in notes for what in ("Budget", "KernelSpecification.Profiling", "the condition")
    )
    spec = tomllib.loads((project.folder / "s.toml").read_text())
    assert (spec["params"], spec["constraints"]) == ({"bx": [64, 16, 32, 128]}, ["bx <= problem_size_x"])
    assert project.json("run", "s.toml", "--config", "bx=32", "--device", "emulator:sm_80")["compared"]
    assert "exists and is not" in farm_here("convert", "t1.json", "--to", "k.cu", status=2)


def test_a_t1_float_parameter_takes_arithmetic(project, farm_here):
    project.write("k.cu", "__global__ void f(float *y) { *y = rate; }")
    parameters = [{"Name": "rate", "Type": "float", "Values": "[0.5, 1, 2.5]", "Default": "2.5"}]
    space = {"TuningParameters": parameters, "Conditions": [{"Expression": "rate * 2 > 1"}]}
    kernel = {"Language": "CUDA", "KernelName": "f", "KernelFile": "k.cu", "LocalSize": {"X": "1"}}
    kernel |= {
        "GlobalSize": {"X": "1"},
        "Arguments": [{"Name": "y", "Type": "float", "MemoryType": "Vector", "AccessType": "WriteOnly", "Size": 1}],
    }
    project.write("t1.json", json.dumps({"ConfigurationSpace": space, "KernelSpecification": kernel}))
    farm_here("convert", "t1.json", "--to", "s.toml")
    show = ("show", "s.toml", "--device", "emulator:sm_80", "--config")
    assert repr(farm_here(*show, "rate=1")["params"]) == "{'rate': [2.5, 0.5, 1.0]}"
    assert "breaks the constraint" in farm_here(*show, "rate=0.5", status=2)

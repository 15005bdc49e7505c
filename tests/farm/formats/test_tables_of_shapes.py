"""Tables of many shapes, and the tables of configs that serving stacks read."""

import json
import random

import pytest

from farm.formats.tables.reading import read_file
from farm.records.errors import FarmError
from tests.support import waves

SHAPES = "M,dtype,TILE,time_ms,status\n1,half,8,2.5,ok\n1,half,16,3,ok\n2048,half,8,9,ok\n2048,half,16,7,ok\n"
TABLE = {"1": {"TILE": 16, "num_warps": 4}, "64": {"TILE": 32, "num_warps": 8}}
NAME = "E=8,N=7168,device_name=NVIDIA_H100_80GB_HBM3,dtype=fp8_w8a8,block_shape=[128,128].json"


@pytest.mark.parametrize("seed", range(5))
def test_rows_in_any_order_and_spelling_reach_their_shapes(project, seed):
    generator, (head, *lines) = random.Random(seed), waves.as_csv(6).splitlines()
    generator.shuffle(lines)
    text = generator.choice(["\n", "\r\n"]).join([head.replace("H,W", generator.choice(["H,W", "h,w"])), *lines, ""])
    tables = read_file(
        project.write("k/gpu.csv", text.replace(",", generator.choice(",;\t"))), shape_columns=["W", "H"]
    )
    assert sorted(sorted(each.shape.items()) for each in tables) == sorted(
        sorted(its.items()) for its in waves.shapes(6)
    )
    assert all(row.time_ms == waves.time_ms(each.shape, row.candidate.config) for each in tables for row in each.rows)
    assert {len(each.rows) for each in tables} == {6}


@pytest.mark.parametrize(
    ("old", "new", "columns", "cause"),
    [
        ("", "", "M,K", "no column 'K' for --shape-columns"),
        ("", "", "M,m", "names a column twice"),
        ("", "", "M,dtype,TILE", "no parameter columns beside"),
        ("2048,half,16", "2O48,half,16", "M", "line 5: M '2O48' is not a whole number"),
        ("2048,half,16", "20.5,half,16", "M", "line 5: M '20.5' is not a whole number"),
    ],
)
def test_a_bad_shape_column(project, old, new, columns, cause):
    with pytest.raises(FarmError, match=cause):
        read_file(project.write("k/gpu.csv", SHAPES.replace(old, new)), shape_columns=columns.split(","))


def test_a_file_of_shapes_is_one_import_and_gives_a_table(project, farm_here, store_url):
    def run(*arguments, **options):
        return farm_here(*arguments, "--db", store_url, **options)

    arguments = ("import", project.write("k/Big GPU.csv", SHAPES), "--shape-columns", "M,dtype", "--shape", "E=8,N=4")
    assert [(each["rows"], each["new"], each["shapes"]) for each in run(*arguments) + run(*arguments)] == [
        (4, 4, 2),
        (4, 0, 2),
    ]
    assert {each["run"] for each in run("trials")} == {1}
    expected = {"1": {"TILE": 8}, "2048": {"TILE": 16}}
    assert run("export", "k", "--table", "M", "--to", ".") == expected
    assert json.loads((project.folder / "E=8,N=4,device_name=Big_GPU.json").read_text()) == expected

    # Its own table is replaced when the winners change, but neither an edited one nor anyone else's.
    run("export", "k", "--table", "M", "--to", "t.json")
    project.write("k/Big GPU.csv", SHAPES.replace("2.5", "4"))
    run(*arguments)
    assert run("export", "k", "--table", "M", "--to", "t.json")["1"] == {"TILE": 16}
    for text in ((project.folder / "t.json").read_text().replace("16", "17"), json.dumps(expected, indent=4) + "\n"):
        assert "--force" in run("export", "k", "--table", "M", "--to", project.write("t.json", text), status=2)

    assert "it has M, E, N" in run("export", "k", "--table", "dtype", "--to", "u.json", status=2)
    run(*arguments[:-1], "E=8,N=5")
    assert "choose with --shape" in run("export", "k", "--table", "M", "--to", "u.json", status=2)
    run(*arguments, "--device", "other")
    assert "choose one with --device" in run("export", "k", "--table", "M", "--to", "u.json", status=2)


def test_a_table_of_configs_is_described_by_its_name(project):
    text = "\ufeff" + json.dumps({"triton_version": "3.5.0", **TABLE}, indent=4).replace("\n", "\r\n")
    table = read_file(project.write(f"moe/{NAME}", text))
    assert (table.kernel, table.device, table.configs) == (
        "moe",
        "NVIDIA H100 80GB HBM3",
        {1: TABLE["1"], 64: TABLE["64"]},
    )
    assert table.shape == {"E": 8, "N": 7168, "dtype": "fp8_w8a8", "block_shape": "[128,128]"}


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('{"1": {"A": 1}, "2": {"A": ', "is cut off"),
        ('{"1": {"A": 1}, "1": {"A": 2}}', "that size twice"),
        ('{"1": {"A": 1}, "two": {"A": 2}}', "'two': its key is not a size"),
        ('{"1": {"A": null}}', "'A' has no value"),
        ('{"1": {"A": 1}, "2": {"A": "n/a"}}', "'2': A is a number at other sizes"),
        ('{"1": [16, 32]}', "not an object of parameters"),
    ],
)
def test_a_bad_table_of_configs(project, text, cause):
    with pytest.raises(FarmError, match=cause):
        read_file(project.write("t.json", text))


def test_starting_points_are_no_results_and_can_be_forgotten(project, farm_here, store_url):
    def run(*arguments, **options):
        return farm_here(*arguments, "--db", store_url, **options)

    path = project.write(f"moe/{NAME}", json.dumps(TABLE))
    assert [each["new"] for each in run("import", path) + run("import", path)] == [2, 0]
    assert (run("best", status=1), "has no times" in run("replay", path, status=2)) == ([], True)
    question = ("best", "moe", "--shape", "M=40,E=8", "--predict")
    assert [(each["config"], each["evidence"]) for each in run(*question)] == [(TABLE["64"], "predicted")]
    project.write(f"moe/{NAME}", json.dumps({"64": {"TILE": 128}}))
    assert (run("import", path)[0]["new"], run(*question)[0]["config"]) == (1, {"TILE": 128})
    run("forget", "--run", 2, "--yes")
    assert run(*question)[0]["config"] == TABLE["1"]


def test_a_search_begins_at_the_nearest_starting_point(project, farm_here):
    table = {"1": {"MICROSECONDS": 500}, "900": {"MICROSECONDS": 333, "OTHER": 1}}
    farm_here("import", project.write("t.json", json.dumps(table)), "--kernel", "twice")
    spec = project.spec(params={"MICROSECONDS": list(range(990, 300, -10))})
    assert project.json("tune", spec, "--trials", 2)[0]["config"] == {"MICROSECONDS": 330}

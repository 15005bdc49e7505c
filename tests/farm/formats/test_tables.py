"""Reading tables, and `farm import` and `farm replay` on them."""

import csv
import gzip
import io
import json
import lzma
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from farm.formats.tables.reading import read_tables
from farm.records.errors import FarmError
from tests.support.project import ROOT
from tests.support.tables import as_csv, made_up


def read_table(path):
    (table,) = read_tables(path)
    return table


CLEAN = "TILE,KIND,FAST,time_ms,status\n8,rows,true,1.25,ok\n16,columns,false,,compile_error\n32,rows,true,1234.5,ok\n"
EUROPEAN = CLEAN.replace(",", ";").replace(".", ",")
SAVED_AS = {
    "a BOM and CRLF": b"\xef\xbb\xbf" + CLEAN.replace("\n", "\r\n").encode(),
    "semicolons and decimal commas": EUROPEAN,
    "grouped thousands": EUROPEAN.replace("1234,5", "1.234,5"),
    "quoted decimal commas": CLEAN.replace("1.25", '"1,25"').replace("1234.5", '"1234,5"'),
    "tabs in UTF-16": CLEAN.replace(",", "\t").encode("utf-16"),
    "a title and blank rows": "Results, of Monday\n\n" + CLEAN.replace("\n", "\n,,,,\n\n"),
    "other letter case": CLEAN.replace("time_ms,status", "Time (ms),STATUS")
    .replace("ok", "OK")
    .replace("true", "TRUE"),
    "an index column": "".join(f"{n or ''},{line}\n" for n, line in enumerate(CLEAN.splitlines())),
    "gzip": gzip.compress(CLEAN.encode()),
}


@pytest.mark.parametrize("saved", SAVED_AS)
def test_reads_like_a_clean_one(project, saved):
    clean = read_table(project.write("k/gpu.csv", CLEAN))
    assert clean.rows[0].candidate.config == {"TILE": 8, "KIND": "rows", "FAST": True}
    assert [row.time_ms for row in clean.rows] == [1.25, None, 1234.5]
    assert read_table(project.write("k/gpu.csv", SAVED_AS[saved])) == clean


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (CLEAN + "64,rows,true,fast,ok\n", "line 5: time_ms 'fast'"),
        (CLEAN + "64,rows,true,-1,ok\n", "line 5: time_ms '-1'"),
        (CLEAN + "64,rows,true,nan,ok\n", "line 5: time_ms 'nan'"),
        (CLEAN + "64,rows,true,1,fine\n", "line 5: status 'fine'"),
        (CLEAN + "64,rows\n", "line 5: it has 2 cells"),
        (CLEAN + "64,rows,true,1,5,ok\n", "needs quotes"),
        (CLEAN + ",rows,true,1,ok\n", "line 5: TILE '' is empty"),
        ("A,transforms,time_ms,status\n1,vec_ld vec_ld,1,ok\n", "line 2: transforms"),
        ('time_ms,status,A\n3,ok,x\n2,ok,"y\n1,ok,z\n', "line 3: .* quote left open"),
        ('A,time_ms,status\n1,987,ok\n2,"1,234",ok\n', "line 3: .* either of two numbers"),
        ("A,A,time_ms,status\n1,1,1,ok\n", "'A' twice"),
        ("A,time_ms,status\n", "no rows"),
        ("A,B\n1,2\n", "no header"),
        (gzip.compress(CLEAN.encode())[:-9], "cannot read"),
        (b"\1\2\0\0\3", "binary"),
        (b"PK\3\4\0\0xl/workbook.xml", "workbook; save it as CSV"),
        (b"SQLite format 3\0\1", "an SQLite database"),
        (lzma.compress(CLEAN.encode()), "xz"),
        ("version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        ('<?xml version="1.0"?>\n<Root><Metadata KttVersion="2.2.0"/>', "KTT's XML"),
        ('[{"A": 1, "time_ms": 2}]', "a JSON array"),
        ('{"A": 1}\n{"A": 2}\n', "JSON Lines"),
        ((ROOT / "configs/sgemm.toml").read_text(), "a kernel's spec"),
        ("\n", "is empty"),
        ('// results\n{"results": []}', "JSON with other text before it"),
        (CLEAN + "#REF!,rows,true,1,ok\n", "line 5: TILE .* spreadsheet's error"),
        ("A,time,status\n1,1,ok\n", "line 1 has status, but no time_ms"),
        (CLEAN + "64,rows,true,1,o", "is it cut off"),
        ("A\ttime_ms\tstatus\n8\t950\tok\n16\t1,250\tok\n", "line 3: .* either of two numbers"),
        ("A;time_ms;status\n8;950;ok\n16;1.250;ok\n", "line 3: .* either of two numbers"),
        ("A;time_ms;status\n8;950;ok\n16;1,255 ms;ok\n", "line 3: .* either of two numbers"),
        ("A,time_ms,status\n8,950,ok\n16,1.255,ok\n", "line 3: .* either of two numbers"),
        ("A;time_ms;status\n512;9;ok\n1.024;8;ok\n", "line 3: A .* either of two numbers"),
    ],
    ids=lambda value: ascii(value[-24:]),
)
def test_names_what_it_cannot_read(project, content, cause):
    with pytest.raises(FarmError, match=cause):
        read_table(project.write("bad.csv", content))


@given(
    st.lists(st.tuples(st.integers(-(10**9), 10**9), st.text('ab ;,"|', max_size=4), st.floats(1e-9, 1e9)), min_size=1),
    st.sampled_from(",;\t|"),
    st.sampled_from(".,"),
)
def test_reads_back_what_a_csv_writer_wrote(tmp_path_factory, rows, separator, mark):
    writer = csv.writer(text := io.StringIO(), delimiter=separator)
    writer.writerow(["N", "WORD", "time_ms", "status"])
    writer.writerows([n, f"<{word}>", repr(time_ms).replace(".", mark), "ok"] for n, word, time_ms in rows)
    (path := tmp_path_factory.getbasetemp() / "drawn.csv").write_text(text.getvalue())
    found = [(row.candidate.config["N"], row.candidate.config["WORD"], row.time_ms) for row in read_table(path).rows]
    assert found == [(n, f"<{word}>", time_ms) for n, word, time_ms in rows]


@pytest.mark.parametrize(
    ("cells", "values"),
    [
        (["512", '"1,024"'], [512, 1024]),
        (["1", "2.0", "2.5"], [1, 2, 2.5]),
        (["1", "auto", "#0f0"], [1, "auto", "#0f0"]),
        (['"32,8"', '"16,4"'], ["32,8", "16,4"]),
        (["11.1", "11.10"], ["11.1", "11.10"]),
    ],
)
def test_a_parameters_values(project, cells, values):
    table = read_table(project.write("t.csv", "A,time_ms,status\n" + "".join(f"{cell},1.5,ok\n" for cell in cells)))
    assert [row.candidate.config["A"] for row in table.rows] == values


def read_with_warnings(project, content, **options):
    (table,) = read_tables(project.write("t.csv", content), warn=(warnings := []).append, **options)
    return table, " ".join(warnings)


@pytest.mark.parametrize(
    ("separator", "cells", "times", "warns"),
    [
        (",", ["2", "1.125"], [2, 1.125], False),
        (";", ["2", "1,125"], [2, 1.125], False),
        (",", ["1.250", "2.500"], [1.25, 2.5], False),
        (";", ["1.250", "2.500"], [1.25, 2.5], True),
        (";", ["950,5", "1.250"], [950.5, 1250], False),
        ("\t", ["950", "1.2500"], [950, 1.25], False),
    ],
)
def test_times_whose_column_settles_their_mark(project, separator, cells, times, warns):
    lines = [["A", "time_ms", "status"], *([str(at), cell, "ok"] for at, cell in enumerate(cells))]
    table, warning = read_with_warnings(project, "".join(separator.join(line) + "\n" for line in lines))
    assert ([row.time_ms for row in table.rows], "two numbers" in warning) == (times, warns)


@pytest.mark.parametrize("header", ["A,status,time_ms", "time_ms,status,A", "A,time_ms,status"])
def test_a_table_that_is_cut_in_its_last_row_has_no_silent_new_winner(project, header):
    rows = [{"A": "8", "time_ms": "120.5"}, {"A": "32", "time_ms": "111.5"}, {"A": "64", "time_ms": "130.25"}]
    lines = [header, *(",".join((row | {"status": "ok"})[name] for name in header.split(",")) for row in rows)]
    text = "\n".join(lines)
    assert read_with_warnings(project, text) == read_with_warnings(project, text + "\n")
    for length in range(text.rindex("\n") + 2, len(text)):
        try:
            table, warning = read_with_warnings(project, text[:length])
        except FarmError as error:
            assert "is it cut off?" in str(error)
        else:
            assert table.winner.candidate.config == {"A": 32}
            assert ("may be cut off" in warning) == (len(table.rows) == 2)


@pytest.mark.parametrize(
    ("name", "cells"),
    [("notes", "fine,fine,NaN on rerun"), ("Comment", ",,bad"), ("repeat", "1,1,2"), ("Run #", "0,1,2")],
)
def test_notes_and_repeats_are_no_parameters(project, name, cells):
    text = "TILE,{},time_ms,status\n8,{},2,ok\n16,{},1,ok\n16,{},,wrong_result\n".format(name, *cells.split(","))
    table, warning = read_with_warnings(project, text)
    assert table.winner.candidate.config == {"TILE": 8}
    assert name in warning


@pytest.mark.parametrize(
    ("name", "cells", "is_doubted"),
    [
        ("Bemerkung", "gut,gut,NaN im Test", True),
        ("Versuch", "1,1,2", True),
        ("REPEAT", "1,1,2", True),
        ("run", "mon,mon,tue", True),
        ("UNROLL", "1,1,2", False),
        ("layout", "rows,rows,columns", False),
    ],
)
def test_a_winner_does_not_hinge_on_a_doubtful_column(project, farm_here, name, cells, is_doubted):
    text = "TILE,{},time_ms,status\n8,{},2,ok\n16,{},1,ok\n16,{},,wrong_result\n".format(name, *cells.split(","))
    replay = ["replay", project.write("t.csv", text), "--strategy", "grid", "--seeds", 1]
    if is_doubted:
        assert f"line 4 has a wrong_result, and differs from the fastest row only in {name}" in farm_here(
            *replay, status=2
        )
    else:
        assert farm_here(*replay)["optimum_ms"] == 1
    assert farm_here(*replay, "--parameters", "TILE")["optimum_ms"] == 2
    assert farm_here(*replay, "--parameters", f"TILE,{name}")["optimum_ms"] == 1


def test_the_imported_winner_is_the_fastest_that_never_went_wrong(project, farm_here):
    farm_here("import", first := project.write("k/d.csv", "A,time_ms,status\n1,1,ok\n1,,wrong_result\n2,2,ok\n"))
    assert farm_here("replay", first, "--seeds", 1)["optimum_ms"] == 2
    farm_here("import", project.write("k/d.csv", "A,B,time_ms,status\n3,3,5,ok\n"))
    assert [each["config"] for each in farm_here("best")] == [{"A": 2}]


def test_reads_the_published_tables():
    if not (path := ROOT.parent / "shared/spaces/convolution/A100.csv.gz").exists():
        pytest.skip("the recorded spaces are not part of the repository")
    with gzip.open(path, "rt") as file:
        expected = [float(row["time_ms"]) if row["status"] == "ok" else None for row in csv.DictReader(file)]
    assert [row.time_ms for row in read_table(path).rows] == expected


def test_imports_all_or_nothing_and_only_once(project, farm_here, store_url, monkeypatch):
    monkeypatch.setenv("FARM_DB", store_url)
    project.write("blur/A100.csv", CLEAN)
    project.write("blur/bad.csv", CLEAN + "64,rows,true,fast,ok\n")
    assert "line 5" in farm_here("import", "blur/A100.csv", "blur/bad.csv", status=2)
    assert farm_here("import", "blur/A100.csv")[0]["new"] == 3
    project.write("again.csv", EUROPEAN + "64;rows;true;0,5;ok\n")
    assert farm_here("import", "again.csv", "--kernel", "blur", "--device", "A100")[0]["new"] == 1
    assert [trial["time_ms"] for trial in farm_here("trials")] == [1.25, None, 1234.5, 0.5]
    result = farm_here("export", "blur", "--to", "out")
    assert (result["device"], result["config"]["TILE"], result["evidence"]) == ("A100", 64, "imported")


# Nothing but the base package.
WITHOUT_TORCH = (sys.executable, "-c", "import sys; sys.modules['torch'] = None; import farm.__main__ as m; m.main()")


def test_replay_learns_from_a_store_only_if_given_one_and_needs_no_torch(project):
    table = made_up()
    project.write("bowl/gpu.csv", as_csv(table))
    project.farm("import", project.write("bowl/other.csv", as_csv(made_up("other", size=200))))
    before, replay = (project.folder / "farm.db").read_bytes(), ["replay", "bowl/gpu.csv", "--trials", 6, "--seeds", 2]
    cold, warm = (project.json(*replay, *db, program=WITHOUT_TORCH) for db in ([], ["--db", "farm.db"]))
    assert cold["optimum_ms"] == table.optimum_ms
    assert [(run["seed"], len(set(run["rows"]))) for run in cold["runs"]] == [(0, 6), (1, 6)]

    def best(output):
        return [min(table.rows[row].time_ms or 99 for row in run["rows"]) for run in output["runs"]]

    assert max(best(warm)) < min(best(cold)), json.dumps([cold, warm])
    assert (project.folder / "farm.db").read_bytes() == before
    assert "[learn]" in project.farm(*replay, "--strategy", "rl", program=WITHOUT_TORCH, status=2).stderr

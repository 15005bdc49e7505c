"""What all commands share: the grammar, shell completion, tables, and the decoding of files."""

import codecs
import sys

import pytest

from farm.cli import app
from farm.files.reading import decode, read_utf8
from farm.text.formatting import print_table


@pytest.mark.parametrize("words", ["", "tune", "best a b://me:secret@x", "best --pw=secret", "report --to --force"])
def test_a_usage_error_has_status_2_and_shows_no_password(capsys, words):
    assert app.main(words.split()) == 2
    assert "farm: error: " in (error := capsys.readouterr().err)
    assert "secret" not in error


def test_shared_options_may_come_first_and_the_last_wins(project):
    assert project.farm("--json", "trials").stdout == "[]\n"
    assert "c.db" in project.farm("--db", "a.db", "best", "--db", "b.db", "--db", "c.db", status=1).stderr


def test_the_shell_completes_options(project):
    asked = {"_FARM_COMPLETE": "complete_bash", "COMP_WORDS": "farm best --ne", "COMP_CWORD": "2"}
    assert project.farm(env=asked).stdout.split() == ["--nearest"]


@pytest.mark.parametrize("is_terminal", [False, True])
def test_a_table_shows_text_as_it_is(capsys, monkeypatch, is_terminal):
    monkeypatch.setattr(sys.stdout, "isatty", lambda: is_terminal)
    print_table(["name"], [["[/b] :smile:"], [long := "x" * 500]])
    assert "[/b] :smile:" in (shown := capsys.readouterr().out)
    assert long in ("".join(shown.split()) if is_terminal else shown)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_text_is_decoded_and_a_source_keeps_its_bytes(project, encoding):
    content = (text := '\x01"\xb5s \xd7 \u20ac"').encode(encoding)
    assert decode(content)[0] == text
    expected = text.encode() if encoding == "utf-16" else content.removeprefix(codecs.BOM_UTF8)
    assert read_utf8(project.write("k.c", content), 100) == expected

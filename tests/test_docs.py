"""Types along with the manual: saves the files that a page shows, runs its commands, and compares their output."""

import re
import shutil
import sys
from pathlib import Path

import pytest

from tests.support.project import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
BLOCK = re.compile(r"(?:`([\w./]+)`:\n\n)?^```(\w*)\n(.*?)^```", re.MULTILINE | re.DOTALL)


def name_of(page):
    return str(page.relative_to(ROOT))


def outline(line):
    """Without what varies between machines and runs: the device's name, the config, and the numbers."""
    line = re.sub(r" on (?!\d).*?(?=: |$)", " on DEVICE", line.strip()).replace("finalists", "finalist")
    return " ".join(re.sub(r"\S+=\S+|-?\d[\d,.]*(e-?\d+)?( [num]?s\b)?", "#", line).split())


def type_along(project, page):
    for name, language, text in BLOCK.findall(page.read_text()):
        if language == "console":
            for command, shown in re.findall(r"^\$ (.*)\n((?:(?!\$ ).*\n)*)", text, re.MULTILINE):
                yield command, shown.splitlines()
        elif language == "diff":
            old, new = (line[1:] for line in text.splitlines())
            project.write(name, (project.folder / name).read_text().replace(old, new))
        elif name:
            project.write(name, text)


@pytest.mark.parametrize("page", [page for page in PAGES if "```console" in page.read_text()], ids=name_of)
def test_the_examples_run_as_shown(project, page):
    environment = {"PATH": f"{Path(sys.executable).parent}:/usr/local/bin:/usr/bin:/bin"}
    if page.name == "contributing.md":  # it edits a clone
        for name in ("configs", "db", "farm", "kernelgen", "ptxopt", "search", "workers"):
            shutil.copytree(ROOT / name, project.folder / name, symlinks=True)
        environment["PYTHONPATH"] = str(project.folder)
    for command, shown in type_along(project, page):
        status = int(any("FAULT" in line for line in shown))
        done = project.farm("-c", command, program=["sh"], env=environment, status=status)
        printed = set(map(outline, (done.stderr + done.stdout).splitlines()))
        # Which candidates lead on the way depends on the order in which they are tried.
        missing = [
            line for line in shown if outline(line) not in printed and not re.match(r"\s*(best |\.\.\.|$)", line)
        ]
        assert not missing, done.stderr + done.stdout


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=name_of)
def test_every_link_leads_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([\w./-]*)#?([\w-]*)\)", BLOCK.sub("", page.read_text())):
        target = page.parent / path if path else page
        assert target.exists(), path
        headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE) if anchor else [""]
        assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings], path

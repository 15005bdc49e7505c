"""The report, in headless Chromium."""

import collections
import dataclasses
import os
import random
import shutil

import pytest
from selenium import webdriver
from selenium.webdriver.common.by import By

from farm.db import predictors
from farm.db.database import Database
from farm.db.location import Location
from farm.db.run_storage import RunStorage
from farm.db.sweeps import SweepStorage
from farm.records.candidate import Candidate
from farm.records.device import Device, DeviceType
from farm.records.job import Build
from farm.records.measurement import Measurement, Trial
from farm.records.sweep_result import Finding
from farm.records.task import Task, Winner
from farm.report.analysis import analyse
from farm.sweep.comparison import unresolved
from tests.support import tools

MARKUP = "</script><img src=x onerror=alert(1)><b>bold</b> & {{ 7 * 7 }}"
MODEL = DeviceType(Device("cuda", f"GPU {MARKUP}", "sm_90", "550", 1, {}), "nvrtc")


def fill(url):
    """Two sweeps. The second finds the last shape slower, and the first faster."""
    with Database(Location.parse(url), writable=True) as database:
        for night in range(2):
            sweep = SweepStorage(database, ("a", "b"), MARKUP)
            storage = RunStorage(database, MARKUP, "auto", 0, {}, sweep.id)
            for size in (1, 2, 5, 10, 20, 50, 100):
                task_id = storage.open_task(Task(MARKUP, f"v{night}", "cuda", {"N": size}, MODEL, {}))
                candidates = [Candidate.of({MARKUP: x % 4, "B": x // 4}, ("vec_ld",) * (x % 3 > 0)) for x in range(20)]
                times = [size / 20 * (4 - x % 4) for x in range(20)]
                trials = [Trial(c, "search", Measurement("ok", (t,))) for c, t in zip(candidates, times, strict=True)]
                failures = [Measurement("compile_error", error=f"k.cu:{line}: error: {MARKUP}") for line in range(3)]
                trials += [Trial(candidates[0], "search", failure) for failure in failures]
                storage.commit(task_id, trials, Winner(trials[3], Build("cuda", {"a": b""}, "", (), (), ""), trials[0]))
                verdict = {100: "regression", 1: "gain"}.get(size, "same") if night else "new"
                ratio = 1.25 if verdict == "regression" else 0.8
                finding = Finding(verdict, 4.0, ratio, "side by side", 0, {"driver": ["540", MARKUP]})
                finding = dataclasses.replace(finding, unresolved=unresolved(finding, None, 0.05, sweep.id))
                sweep.record(task_id, trials[3], trials[0], finding)
            figures = {"kernel": MARKUP, "evidence": "measured", "tasks": 7, "trials": 140, "held_out": 7}
            figures |= {"held_out_by": "shape", "loss": 0.04 / (1 + night), "nearest_loss": 0.1}
            predictors.add(database, figures, {}, sweep.id)
            use = {MODEL.device.name: {"devices": 2, "offered_s": 100, "busy_s": 93, "trials": 161}}
            sweep.note(outcome="done", devices=use, problems=[{"spec": "s", "message": MARKUP}])


@pytest.fixture
def browser():
    tools.require("chromium", "chromedriver")
    options = webdriver.ChromeOptions()
    options.binary_location = shutil.which("chromium")
    flags = "headless disable-gpu disable-quic no-first-run disable-sync disable-component-update"
    flags += " disable-background-networking"
    for flag in [*flags.split(), "host-resolver-rules=MAP * ~NOTFOUND", *["no-sandbox"] * (os.geteuid() == 0)]:
        options.add_argument(f"--{flag}")
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    with webdriver.Chrome(options, webdriver.ChromeService(shutil.which("chromedriver"))) as browser:
        yield browser


def test_the_page(project, farm_here, browser):
    assert farm_here("report", "--to", "r.html", status=1) is None
    fill("farm.db")
    farm_here("report", "--to", "r.html")
    browser.get((project.folder / "r.html").as_uri())

    def texts(selector):
        return [each.text for each in browser.find_elements(By.CSS_SELECTOR, selector) if each.is_displayed()]

    assert texts("h2")[:2] == ["Regressions", "Gains"]
    row = [
        MARKUP,
        "N=100",
        f"GPU {MARKUP}",
        "5 ms",
        "4 ms",
        "+25.0%",
        "side by side, in sweep 2",
        f"the driver, from 540 to {MARKUP}",
    ]
    assert texts("#regression-table td") == row
    assert texts("#failure-table tr:first-child td")[3:] == ["compile_error", "3", f"k.cu:0: error: {MARKUP}"]
    assert texts("#device-table tr:first-child td")[-1] == "93%"
    assert {text.strip() for text in texts("#importance .ytick")} == {MARKUP[:60].strip(), "B", "(transforms)"}
    assert (len(texts("#winner-times .point")), len(texts("figure"))) == (2, 7)
    assert (texts("#prediction-table td:nth-child(4)"), len(texts("#losses .point"))) == (["2.0%", "4.0%"], 2)
    assert (texts("#parameters figcaption"), texts("#parameter-0 .xtick")) == ([MARKUP[:60].strip(), "B"], list("0123"))
    for _ in range(2):
        browser.find_element(By.CSS_SELECTOR, "#best-table th:nth-child(4)").click()
    assert texts("#best-table td:nth-child(4)") == ["5 ms", "2.5 ms", "1 ms", "500 us", "250 us", "100 us", "50 us"]
    browser.find_element(By.CSS_SELECTOR, "[data-filters=best-table]").send_keys("gpu n=5")
    assert texts("#best-table td:nth-child(2)") == ["N=50", "N=5"]
    browser.find_element(By.CSS_SELECTOR, "#best-table tbody tr:not([hidden])").click()
    assert "N=50 " in browser.find_element(By.CSS_SELECTOR, "#task :checked").text
    assert browser.find_elements(By.CSS_SELECTOR, "img, td b") == []
    assert (browser.get_log("browser"), browser.execute_script("return performance.getEntriesByType('resource')")) == (
        [],
        [],
    )


def test_both_stores_give_a_report(project, farm_here, store_url):
    fill(store_url)
    assert farm_here("report", "--to", "r.html", "--db", store_url)["bytes"] < 10**7
    assert "<b>1</b> regression" in (project.folder / "r.html").read_text()


def test_no_parameter_gets_the_credit_for_one_that_it_was_tried_with():
    Row, generator, rows = (
        collections.namedtuple("Row", "config transforms purpose status time_ms"),
        random.Random(0),
        [],
    )
    for _ in range(5000):
        cause = generator.randrange(4)
        companion, merges = (
            cause if generator.random() < 0.8 else generator.randrange(4),
            generator.random() < 0.2 + cause / 5,
        )
        time_ms = 2**cause * (0.8 if merges else 1) * generator.lognormvariate(0, 0.02)
        rows.append(Row({"CAUSE": cause, "COMPANION": companion}, ["vec_ld"] * merges, "search", "ok", time_ms))
    found = analyse(rows)
    assert (found.importance["CAUSE"] > 0.9, found.importance["COMPANION"] < 0.01) == (True, True)
    assert found.effects == {"vec_ld": pytest.approx(0.8, abs=0.01)}
    assert found.steps[-1][1] == min(row.time_ms for row in rows)

"""Tunes a mutant beside its sound kernel, through the real `farm.tune`. CUDA runs on the emulator."""

import contextlib
import io
import tempfile
from pathlib import Path

import farm
from farm.db import queries
from farm.db.database import Database
from farm.db.location import Location
from tests.mutants.mutations import Mutation


def verdict(mutation: Mutation) -> str:
    """`wins`, or the data set that found it out."""
    with tempfile.TemporaryDirectory() as name, contextlib.redirect_stderr(io.StringIO()):
        spec, db = mutation.write_spec(Path(name)), Path(name, "farm.db")
        (result,) = farm.tune(
            spec, strategy="grid", device="emulator:sm_80" if mutation.target == "cuda" else None, db=db
        )
        with Database(Location.parse(db), writable=False) as database:
            failures = [row for row in queries.trial_log(database) if row["status"] != "ok"]
    if result.config["MUTANT"]:
        return "wins"
    assert failures, f"{mutation} lost by its time, so nothing is known of the checks"
    assert all(row["config"]["MUTANT"] and row["status"] != "compile_error" for row in failures), failures
    return "search" if failures[0]["purpose"] == "search" else str(failures[0]["conditions"].get("data_set", "race"))

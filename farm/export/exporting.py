"""Writes winners' stored sources and binaries to a folder, with `kernel.json` to describe them."""

import dataclasses
import functools
import json
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from farm.db import queries
from farm.db.database import Database
from farm.db.location import Location
from farm.db.queries import Row
from farm.export import ranges
from farm.files import overwriting
from farm.records.candidate import assignments
from farm.records.errors import FarmError, NoResultError
from farm.records.export import (
    BUNDLE_VERSION,
    FORMAT_VERSION,
    MANIFEST,
    PREDICTOR,
    SINGLE_VERSION,
    Export,
    export_of,
    range_exports,
    rank_key,
)
from farm.results import answers
from farm.results.result import result_of, weak_checks
from farm.targets import HOST, TARGETS


def _needs_newest_format(build: Mapping[str, Any]) -> bool:
    return any(
        arg["role"] == "scratch" or arg.get("is_null") or "." in arg["name"] or "float8" in arg["dtype"]
        for arg in build["args"]
    ) or any(
        (launch["geometry"] or {}).keys() & {"cluster", "cooperative"}
        or not all(isinstance(each, str) for each in launch["arguments"])
        for launch in build["launches"]
    )


def _manifest(row: Row, files: Mapping[str, bytes]) -> dict[str, Any]:
    if row["evidence"] == "imported":  # a table holds no code, so there is only the config to give
        return {"format_version": SINGLE_VERSION, **result_of(row), "files": []}
    build = row["build"]
    assumes = {"arch": row["arch"], "contiguous": True, "no_alias": True, "aligned": TARGETS[row["target"]].alignment}
    if TARGETS[row["target"]] is HOST:
        from farm.targets.c.alignment import may_need_alignment

        # kernelgen writes only accesses that need none.
        assumes["needs_alignment"] = not row["spec"].get("op") and may_need_alignment(files, build["command"])
    return {
        "format_version": FORMAT_VERSION
        if row["target"] in ("triton", "python") or _needs_newest_format(build)
        else SINGLE_VERSION,
        **result_of(row),
        "target": row["target"],
        "entry": build["launches"][0]["function"],
        "args": [{key: value for key, value in arg.items() if value is not False} for arg in build["args"]],
        "launches": [
            {key: value for key, value in launch.items() if key != "geometry"} | (launch["geometry"] or {})
            for launch in build["launches"]
        ],
        "scratch": build["scratch"],
        "symbols": build["symbols"],
        "build_command": build["command"] or None,
        "assumes": assumes | ({"threads": queries.threads_of(row)} if TARGETS[row["target"]].can("threads") else {}),
        "resources": row["resources"],
        "toolchain": row["toolchain"],
        "driver": row["driver"] or None,
        "files": sorted(files),
    }


def require_one(rows: Sequence[Row]) -> None:
    for option, choices in (
        ("--shape", [assignments(row["shape"]) for row in rows]),
        ("--device", [row["device"] for row in rows]),
    ):
        if len(distinct := dict.fromkeys(choices)) > 1:
            raise FarmError(f"{rows[0]['kernel']} has several winners; choose one with {option}: {'; '.join(distinct)}")


def _chosen(rows: Sequence[Row], takes_several: bool, note: Callable[[str], None]) -> list[Row]:
    with_code = [row for row in rows if row["evidence"] != "imported"]
    if not takes_several or not with_code:
        require_one(rows)
    elif len(with_code) < len(rows):
        note(f"note: {len(rows) - len(with_code)} imported results are left out, since they have no code")
    # A shape and device has several only if nodes of one device name had different drivers or compilers.
    slowest_first = sorted(with_code or rows, key=lambda row: -row["time_ms"])
    fastest = {(frozenset(row["shape"].items()), row["device"]): row for row in slowest_first}
    return sorted(fastest.values(), key=lambda row: row["id"])


def _json(manifest: Mapping[str, Any]) -> bytes:
    return json.dumps(manifest, indent=2).encode() + b"\n"


def _variables(row: Row) -> list[str]:
    """Their order is that of the dispatcher's parameters, so it must not hang on what was tuned."""
    listed, dynamic = (row["spec"].get("shapes") or [{}])[0], row["spec"].get("dynamic", {})
    listed = listed if dynamic.keys() <= listed.keys() else {**dynamic, **listed}
    return list(listed if listed.keys() == row["shape"].keys() else sorted(row["shape"]))


def _single(row: Row, files: dict[str, bytes]) -> tuple[dict[str, Any], dict[str, bytes]]:
    """With the same header as an export of several winners, so that a caller need not change as more are tuned."""
    from farm.export import description
    from farm.export.dispatcher import SOURCES, CDispatcher

    manifest = _manifest(row, files)
    if row["evidence"] == "imported":
        return manifest, files
    if (target := TARGETS[row["target"]]).dispatcher is None:
        added = description.header({".": manifest})
    else:
        prefix = "farm_" * any(name in files for name in SOURCES)  # the kernel's own headers keep their names
        added = CDispatcher(target, _variables(row), [manifest], [files], prefix).sources
    header = next(name for name in added if name.endswith(".h"))
    return manifest | {"header": header, "header_files": sorted(added)}, files | added


def _bundle(
    winners: Sequence[tuple[Row, dict[str, bytes]]], note: Callable[[str], None]
) -> tuple[dict[str, Any], dict[str, bytes]]:
    """Each winner as an export in a folder of its own, and the dispatcher where the binaries can be linked into one."""
    from farm.export import description
    from farm.export.dispatcher import CDispatcher

    files: dict[str, bytes] = {}
    manifests = [_manifest(*winner) for winner in winners]
    for number, ((_, its), manifest) in enumerate(zip(winners, manifests, strict=True)):
        files |= {f"{number}/{name}": content for name, content in {**its, MANIFEST: _json(manifest)}.items()}
    ranked = sorted(range(len(winners)), key=lambda number: rank_key(manifests[number]))
    bundle = {
        "format_version": max(BUNDLE_VERSION, *(each["format_version"] for each in manifests)),
        **{key: manifests[0][key] for key in ("kernel", "target")},
        "entry": None,
        "build_command": None,
        "winners": [
            {**result_of(row), "folder": str(number), "rank": 1 + ranked.index(number)}
            for number, (row, _) in enumerate(winners)
        ],
    }
    if (target := TARGETS[bundle["target"]]).dispatcher is None:
        files |= description.header({str(number): manifests[number] for number in ranked})
        return bundle | {"header": description.HEADER, "files": sorted(files)}, files
    variables = _variables(max((row for row, _ in winners), key=lambda row: row["last_run_id"]))
    dispatcher = CDispatcher(target, variables, [manifests[at] for at in ranked], [winners[at][1] for at in ranked])
    files |= dispatcher.sources
    try:
        files |= dispatcher.build()
    except FarmError as error:
        note(f"note: the dispatcher is written but not built: {error}")
    bundle |= {"entry": dispatcher.entry, "build_command": dispatcher.command, "header": "dispatch.h"}
    return bundle | {"files": sorted(files)}, files


def _objection(manifest: Mapping[str, Any], earlier: Mapping[str, Any]) -> str | None:
    if earlier.get("kernel") != manifest["kernel"]:
        return f"holds the kernel {earlier.get('kernel')}"
    places = "; ".join(dropped := ranges.dropped(manifest, earlier))
    return f"has winners that this export would drop: {places}" if dropped else None


def stored_export(location: Location, result: Mapping[str, Any], note: Callable[[str], None]) -> list[Export]:
    """The winner of the task that a `Result` is of, or all that serves its range, as `farm export` would write it."""
    if missing := [key for key in ("kernel", "shape", "device", "version", "evidence") if key not in result]:
        raise FarmError(f"this is not a result of `farm.tune` or `farm.best`: it has no {missing[0]!r}")
    if result["evidence"] in ("imported", "predicted"):
        raise FarmError(
            f"this result of {result['kernel']} is {result['evidence']}, and has a config but no binary; "
            "tune the kernel"
        )
    question = answers.Question(*(result[key] for key in ("kernel", "shape", "device", "version")))
    with Database(location, writable=False) as database:
        rows = [row for row in answers.select(database, question, lambda _: None) if row["shape"] == result["shape"]]
        if not rows:
            raise NoResultError(f"the store {database.location} no longer has this result of {question.kernel}")
        if dynamic := rows[0]["spec"].get("dynamic"):
            fixed = {name: size for name, size in result["shape"].items() if name not in dynamic}
            its = answers.select(
                database, dataclasses.replace(question, shape=fixed, version=rows[0]["version"]), lambda _: None
            )
            if served := ranges.stored_ranges(database, its, _manifest, note):
                return range_exports(served[0], served[1].__getitem__)
        row, files = queries.winner_with_files(database, rows[0]["kernel"], rows[0]["id"])
    if not files:
        raise NoResultError(f"a run has just withdrawn the winner of {question.kernel}; try again")
    if (row["config"], row["transforms"]) != (result.get("config"), result.get("transforms")):
        winner = " ".join([assignments(row["config"]), *row["transforms"]])
        note(f"note: {question.kernel} has a newer winner than this result, so that one is loaded: {winner}")
    return [export_of(_manifest(row, files), files)]


def _of_winners(
    database: Database, rows: Sequence[Row], note: Callable[[str], None]
) -> tuple[dict[str, Any], dict[str, bytes]]:
    winners = [queries.winner_with_files(database, row["kernel"], row["id"]) for row in rows]
    if any(not files and row["evidence"] != "imported" for row, files in winners):
        raise NoResultError(f"a run has just withdrawn the winner of {rows[0]['kernel']}; try again")
    for row, _ in winners:
        if weakness := weak_checks(result_of(row)):
            note(f"note: the winner{' at ' * bool(row['shape'])}{assignments(row['shape'])} was checked on {weakness}")
    manifest, files = _bundle(winners, note) if winners[1:] else _single(*winners[0])
    beside = _predictor(database, rows)
    return manifest | {"files": sorted([*manifest["files"], *beside])}, files | beside


def _predictor(database: Database, rows: Sequence[Row]) -> dict[str, bytes]:
    if rows[0]["target"] != "triton":
        return {}
    from farm.export.predictor import predictor_file

    return {PREDICTOR: predictor_file(database, rows)}


def export(
    db: str | os.PathLike[str] | None,
    question: answers.Question,
    folder: Path,
    force: bool,
    note: Callable[[str], None],
) -> dict[str, Any]:
    """Returns what `kernel.json` holds."""
    with Database(Location.parse(db), writable=False) as database:
        rows = answers.select(database, question, note)
        is_open = not any((question.shape or {}).keys() & row["spec"].get("dynamic", {}).keys() for row in rows)
        if served := is_open and ranges.stored_ranges(database, rows, _manifest, note):
            latest = max((row for row in rows if row["spec"].get("dynamic")), key=lambda row: row["last_run_id"])
            manifest, files = ranges.with_dispatcher(*served, _variables(latest), note)
        else:
            manifest, files = _of_winners(database, _chosen(rows, question.shape is None, note), note)
    try:
        return overwriting.write_folder(
            folder, MANIFEST, manifest, files, functools.partial(_objection, manifest), force
        )
    except OSError as error:
        raise FarmError(f"cannot export to {folder}: {error.strerror}; check --to") from None

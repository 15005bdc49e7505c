"""The export of a kernel with `dynamic` variables: its stored trees, their binaries, and the C that walks them."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from farm.db import trees
from farm.db.database import Database
from farm.db.queries import Row
from farm.records import decision_tree
from farm.records.candidate import assignments
from farm.records.decision_tree import box_text
from farm.records.errors import FarmError, NoResultError
from farm.records.export import FORMAT_VERSION, rank_key
from farm.records.ranges import WHEN
from farm.targets import TARGETS
from farm.text.formatting import first_few, loss_text

Manifest = dict[str, Any]
Files = dict[str, bytes]
Describe = Callable[[Row, Mapping[str, bytes]], Manifest]  # a winner, as its own export would


def _place(tree: Mapping[str, Any]) -> str:
    return f"{','.join(filter(None, [box_text(tree['dynamic']), assignments(tree['shape'])]))} on {tree['device']}"


def _is_of(tree: Mapping[str, Any], row: Row) -> bool:
    return bool(row["device"] == tree["device"] and tree["shape"].items() <= row["shape"].items())


def require_current(database: Database, tree: Manifest, run_id: int, rows: Sequence[Row]) -> None:
    """A run or a sweep that was cut short may have learnt more than the tree knows."""
    last = max((row for row in rows if _is_of(tree, row)), key=lambda row: row["last_run_id"])
    if any(last["spec"][key] != tree[key] for key in ("dynamic", "constraints")):
        raise NoResultError(
            f"the range or the constraints have changed since the tree of {_place(tree)} was fitted; "
            "run `farm tune` on its spec again"
        )
    served = [(each["row"]["config"], each["row"]["transforms"]) for each in tree["binaries"]]
    wrong = (
        trial
        for trial in trees.wrong_since(database, last, run_id)
        if (trial["config"], trial["transforms"]) in served and _is_of(tree, {**last, **trial})
    )
    if found := tree.get("withdrawn") or next(wrong, None):
        raise NoResultError(
            f"{assignments(found['config'])} serves a part of {_place(tree)}, but a later run found it wrong at "
            f"{assignments(found['shape'])}; run `farm tune` on its spec again"
        )


def stored_ranges(
    database: Database, rows: Sequence[Row], describe: Describe, note: Callable[[str], None]
) -> tuple[Manifest, Files] | None:
    """The trees that the winners in `rows` were measured for, with their binaries. None if they have none."""
    by_id, latest = {row["id"]: row for row in rows if row["spec"].get("dynamic")}, {}
    for stored, contents in trees.of_tasks(database, by_id) if by_id else ():
        tree = {**stored["tree"], "device": by_id[stored["task_id"]]["device"]}
        latest[tree["device"], assignments(tree["shape"])] = stored, tree, contents
    found = [tree for _, tree, _ in latest.values()]
    if left := [row for row in by_id.values() if not any(_is_of(tree, row) for tree in found)]:
        places = first_few([f"{assignments(row['shape'])} on {row['device']}" for row in left])
        outcome = "are left out" if found else "serve only their own shapes"
        note(f"note: the winners at {places} have no tree, so they {outcome}; a whole `farm tune` or sweep fits one")
    if not found:
        return None
    ranked = []
    for stored, tree, contents in latest.values():
        require_current(database, tree, stored["run_id"], list(by_id.values()))
        ranked.append(
            (
                tree,
                [
                    _winner(by_id[stored["task_id"]], at, tree, contents, describe)
                    for at in range(len(tree["binaries"]))
                ],
            )
        )
    return _joined(sorted(ranked, key=lambda pair: rank_key(pair[1][0][0])))


def _winner(task: Row, at: int, tree: Manifest, contents: Files, describe: Describe) -> tuple[Manifest, Files]:
    binary = dict(tree["binaries"][at])
    files = {name.partition("/")[2]: content for name, content in contents.items() if name.startswith(f"{at}/")}
    unknown = dict.fromkeys(("default_time_ms", "default_conditions", "flops", "bytes"))  # they are of the task's shape
    described = describe({**task, **unknown, **binary.pop("row")}, files)
    return {key: value for key, value in described.items() if key != "format_version"} | binary, files


def _joined(ranked: Sequence[tuple[Manifest, Sequence[tuple[Manifest, Files]]]]) -> tuple[Manifest, Files]:
    """With the binaries of all trees numbered in one sequence."""
    winners, listed, files = list[Manifest](), list[Manifest](), Files()
    for tree, binaries in ranked:
        numbers = {at: len(winners) + at for at in range(len(binaries))}
        root = decision_tree.renumbered(decision_tree.from_json(tree["tree"]), numbers)
        own = {key: value for key, value in tree.items() if key not in ("binaries", "unsound")}
        own |= {"evidence": binaries[0][0]["evidence"], "winners": [*numbers.values()]}
        listed.append(own | {"tree": decision_tree.as_json(root)})
        for winner, contents in binaries:
            files |= {f"{len(winners)}/{name}": content for name, content in contents.items()}
            winners.append(winner | {"folder": str(len(winners))})
    losses = [each["expected_loss"] for each in listed]
    head = {"format_version": FORMAT_VERSION, **{key: winners[0][key] for key in ("kernel", "target")}}
    head |= {"entry": None, "build_command": None, "dynamic": listed[0]["dynamic"]}
    head |= {"expected_loss": None if None in losses else max(losses)}
    return head | {"trees": listed, "winners": winners, "files": sorted(files)}, files


def _loss_text(tree: Mapping[str, Any]) -> str:
    estimated = ", by the emulator's estimates" * (tree["evidence"] == "estimated" and bool(tree["held_out"]))
    return loss_text(tree["expected_loss"], len(tree["held_out"])) + estimated


def summary(manifest: Mapping[str, Any]) -> list[str]:
    """What each tree serves, and at what loss."""
    lines = []
    for tree in manifest.get("trees", ()):
        count = len(tree["winners"])
        lines.append(f"{_place(tree)}: {count} {'binary' if count == 1 else 'binaries'}; {_loss_text(tree)}")
        for winner in (
            each for each in map(manifest["winners"].__getitem__, tree["winners"]) if each["only"] is not None
        ):
            lines.append(f"  binary {winner['folder']} failed a check, and serves only {len(winner['only'])} shapes")
        lines += ["  it refuses some shapes that the constraints allow, since no binary is right there"] * (
            not tree["is_whole"]
        )
    return lines


def dropped(manifest: Mapping[str, Any], earlier: Mapping[str, Any]) -> list[str]:
    """What an earlier export serves and this one does not. One device may give way to another, as in any export."""
    old, new = (each.get("trees") or each.get("winners", [each]) for each in (earlier, manifest))
    is_by_device = len({each.get("device") for each in old}) > 1

    def spans(each: Mapping[str, Any]) -> dict[str, Any]:
        return {**{name: (size, size) for name, size in each.get("shape", {}).items()}, **each.get("dynamic", {})}

    def covers(ours: Mapping[str, Any], theirs: Mapping[str, Any]) -> bool:
        wide, narrow = spans(ours), spans(theirs)
        is_within = wide.keys() == narrow.keys() and all(
            wide[name] == (low, high) or ("dynamic" in ours and wide[name][0] <= low and high <= wide[name][1])
            for name, (low, high) in narrow.items()
        )
        return is_within and (not is_by_device or ours["device"] == theirs.get("device"))

    left = (each for each in old if not any(covers(its, each) for its in new))
    return [f"{box_text(spans(each))} on {each.get('device')}".strip() for each in left]


def _in_c(winner: Manifest, box: decision_tree.Box) -> Manifest:
    """With C's expressions in the places of its numbers."""
    from farm.export.c_expressions import c_expression
    from farm.runtime.sizing import with_value

    for path, text in winner["formulas"].items():
        steps = path.replace("/geometry/", "/", 1).split("/")
        winner = with_value(winner, steps, c_expression(text, box, whole=steps[-1] not in ("value", WHEN)))
    label = " ".join([assignments(winner["config"]), *winner["transforms"]])
    return winner | {"conditions": [c_expression(text, box) for text in winner["requires"]], "label": label}


def with_dispatcher(
    manifest: Manifest, files: Files, variables: Sequence[str], note: Callable[[str], None]
) -> tuple[Manifest, Files]:
    """For a target whose binaries C cannot call, dispatch.c only says which one serves a shape."""
    from farm.export.c_templates import environment_in, identifier
    from farm.export.dispatcher import CDispatcher

    target, added = TARGETS[manifest["target"]], Files()
    described = [tree | {"loss_text": _loss_text(tree)} for tree in manifest["trees"]]
    try:
        winners = [_in_c(manifest["winners"][at], tree["dynamic"]) for tree in described for at in tree["winners"]]
        if target.dispatcher is None:
            manifest = manifest | {"entry": identifier(manifest["kernel"]) + "_choose"}
            environment = environment_in(Path(__file__).with_name("dispatcher"))
            facts = {"entry": manifest["entry"], "variables": variables, "trees": described, "winners": winners}
            added = {
                f"dispatch.{kind}": environment.get_template(f"choice.{kind}.jinja").render(facts).encode()
                for kind in "ch"
            }
        else:
            contents = [{name: files[f"{each['folder']}/{name}"] for name in each["files"]} for each in winners]
            dispatcher = CDispatcher(target, variables, winners, contents, trees=described)
            added = dispatcher.sources
            manifest = manifest | {"entry": dispatcher.entry, "build_command": dispatcher.command}
            added = added | dispatcher.build()
    except FarmError as error:
        note(f"note: the dispatcher is {'written but not built' if added else 'not written'}: {error}")
    return manifest | {"header": "dispatch.h" if added else None, "files": sorted(files | added)}, files | added

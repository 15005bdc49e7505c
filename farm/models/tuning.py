"""Has the farm tune a model's heaviest operators, as a sweep, and finds what the store knows of them all."""

import contextlib
import itertools
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from farm.db import queries, trees
from farm.db.database import Database
from farm.db.location import Location
from farm.export.ranges import require_current
from farm.models.devices import wanted_device
from farm.models.options import CompileOptions
from farm.models.plans import Part, Piece, Plan
from farm.records import decision_tree
from farm.records.errors import NoResultError
from farm.runtime.sizing import parsed
from farm.search.bounds import must_hold
from farm.spec.schema import MAX_DYNAMIC
from farm.sweep import session
from farm.sweep.config import SweepConfig
from farm.targets import HOST

_LEAST_S = 6.0  # for one operator: with less, it would get little more than its default and its race
_LEAST_RANGE_S = 12.0  # for one with run-time sizes, which has several shapes, and checks
_LEAST_SHARE = 0.002
_OF_A_WINNER = ("config", "time_ms", "evidence")


def _heaviest(plans: Sequence[Plan], time_s: float) -> list[tuple[Plan, Piece]]:
    def share(pair: tuple[Plan, Piece]) -> float:
        return pair[1].uses * pair[1].rough_cost

    ranked = sorted(((plan, piece) for plan in plans for piece in plan.pieces.values()), key=share, reverse=True)
    able = [pair for pair in ranked if share(pair) >= _LEAST_SHARE and len(pair[1].box) <= MAX_DYNAMIC]
    needed = itertools.accumulate(_LEAST_RANGE_S if piece.box else _LEAST_S for _, piece in able)
    return able[: max(1, sum(each <= time_s for each in needed))]


def tune(options: CompileOptions, plans: Sequence[Plan], note: Callable[[str], None]) -> None:
    began = time.monotonic()
    # The library is built here, so only nodes with this CPU have anything to say.
    devices = {
        plan.target.name: plan.device.name if plan.target is HOST else wanted_device(options, plan.target.name)
        for plan in plans
    }
    config = SweepConfig(options.model, options.address is None, options.time_s, options.trials, devices)
    config.resources = options.resources
    chosen = _heaviest(plans, options.time_s)
    for plan, piece in chosen:
        config.add(kernel := plan.kernel(piece))
        config.weights[kernel] = piece.uses
    if chosen:
        note(f"tuning the heaviest {len(chosen)} of {sum(len(plan.pieces) for plan in plans)} distinct operators")
        session.run_config(config, options.address, options.db, began)


def _bounds(box: decision_tree.Box, piece: Piece) -> list[str]:
    """The tests that the operator's sizes do not pass anyway."""
    tests = []
    for size in piece.operator.sizes:
        low, high = box[size.name]
        tests += [f"{size.name} >= {low}"] * (low > size.least) + [f"{size.name} <= {high}"] * (high < size.extent - 1)
    return tests


def _timed_part(box: decision_tree.Box, piece: Piece, rows: Sequence[queries.Row]) -> decision_tree.Box:
    """If time ran out before the small sizes or the usual ones were timed, the default may be faster there."""
    part = {}
    for name, (low, high) in box.items():
        timed, wanted = [row["shape"][name] for row in rows], [shape[name] for shape in piece.shapes]
        least, most = min(timed), max(timed)
        part[name] = max(low, least) if least > min(wanted) else low, min(high, most) if most < max(wanted) else high
    return part


def _take_tree(piece: Piece, tree: Mapping[str, Any], rows: Sequence[queries.Row]) -> None:
    """Each leaf's first binary that has never failed a check serves it."""
    served: dict[int, list[str]] = {}
    winners = [rows[-1] | each["row"] | each for each in tree["binaries"]]
    for leaf, whole in decision_tree.leaves(decision_tree.from_json(tree["tree"]), tree["dynamic"]):
        number, box = (
            next((each for each in leaf if winners[each]["only"] is None), None),
            _timed_part(whole, piece, rows),
        )
        if number is not None and all(low <= high for low, high in box.values()):
            requires = [f"({text})" for text in winners[number]["requires"] if not must_hold(parsed(text).tree, box)]
            served.setdefault(number, []).append(" and ".join([*_bounds(box, piece), *requires]))
            if not piece.winner or decision_tree.holds(box, piece.shapes[0]):
                piece.winner = {key: winners[number][key] for key in _OF_A_WINNER}
    piece.parts = [
        Part(" or ".join(tests), winners[number]["config"], winners[number]["checked_at"])
        for number, tests in served.items()
    ]


def recall(options: CompileOptions, plan: Plan) -> None:
    """Gives each piece its winners, if the store has any for this very operator and device."""
    with Database(Location.parse(options.db), writable=False) as database:
        by_name: dict[str, list[queries.Row]] = {}
        for row in sorted(queries.tasks_with_winners(database), key=lambda row: row["last_run_id"]):
            if row["time_ms"] is not None and (row["target"], row["device"]) == (plan.target.name, plan.device.name):
                by_name.setdefault(row["kernel"], []).append(row)
        for piece in (each for each in plan.pieces.values() if each.name in by_name):
            version = plan.kernel(piece).version
            rows = [row for row in by_name[piece.name] if row["version"] == version]
            if rows and not piece.box:
                piece.winner = {key: rows[-1][key] for key in _OF_A_WINNER}
            elif found := rows and trees.of_tasks(database, [row["id"] for row in rows]):
                tree = {**(stored := found[-1][0])["tree"], "device": plan.device.name}
                with contextlib.suppress(NoResultError):  # as where a later run has found one of its configs wrong
                    require_current(database, tree, stored["run_id"], rows)
                    _take_tree(piece, tree, rows)

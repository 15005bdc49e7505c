"""Has the farm tune a model's heaviest operators, as a sweep, and finds what the store knows of them all."""

import time
from collections.abc import Callable, Sequence

from farm.db import queries
from farm.db.database import Database
from farm.db.location import Location
from farm.models.devices import wanted_device
from farm.models.options import CompileOptions
from farm.models.plans import Piece, Plan
from farm.spec.schema import MAX_DYNAMIC
from farm.sweep import session
from farm.sweep.config import SweepConfig
from farm.targets import HOST

_LEAST_S = 6.0  # for one operator: with less, it would get little more than its default and its race
_LEAST_SHARE = 0.002


def _heaviest(plans: Sequence[Plan], time_s: float) -> list[tuple[Plan, Piece]]:
    def share(pair: tuple[Plan, Piece]) -> float:
        return pair[1].uses * pair[1].rough_cost

    ranked = sorted(((plan, piece) for plan in plans for piece in plan.pieces.values()), key=share, reverse=True)
    return [pair for pair in ranked if share(pair) >= _LEAST_SHARE and len(pair[1].shape) <= MAX_DYNAMIC][
        : max(1, int(time_s / _LEAST_S))
    ]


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


def recall(options: CompileOptions, plan: Plan) -> None:
    """Gives each piece its winner, if the store has one for this very operator and device."""
    with Database(Location.parse(options.db), writable=False) as database:
        rows = [row for row in queries.tasks_with_winners(database) if row["time_ms"] is not None]
    pieces = {piece.name: piece for piece in plan.pieces.values()}
    for row in sorted(rows, key=lambda row: row["last_run_id"]):
        piece = (
            pieces.get(row["kernel"])
            if (row["target"], row["device"]) == (plan.target.name, plan.device.name)
            else None
        )
        if piece and row["version"] == plan.kernel(piece).version:
            piece.winner = {key: row[key] for key in ("config", "time_ms", "evidence")}

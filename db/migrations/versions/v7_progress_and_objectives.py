"""Format 7: how far a run or a sweep has come, what a sweep gained, and what each task minimises."""

import sqlalchemy as sa
from alembic import op

from farm.records.timing import typical

revision = "7"
down_revision = "6"


def upgrade() -> None:
    op.add_column("farm_runs", sa.Column("seen_at", sa.DateTime(timezone=True)))
    op.add_column("farm_runs", sa.Column("progress", sa.JSON))
    op.create_index("ix_farm_runs_sweep_id", "farm_runs", ["sweep_id"])
    op.add_column("farm_sweeps", sa.Column("progress", sa.JSON))
    op.add_column("farm_sweep_results", sa.Column("gain", sa.Double))
    op.add_column("farm_sweep_results", sa.Column("gain_over", sa.Text))
    op.add_column("farm_tasks", sa.Column("objective", sa.Text, nullable=False, server_default="time"))
    op.add_column("farm_trials", sa.Column("energy_j", sa.Double))
    _fill_in_energy(op.get_bind())


def _fill_in_energy(connection: sa.Connection) -> None:
    tasks = sa.table("farm_tasks", sa.column("id"), sa.column("spec", sa.JSON), sa.column("objective"))
    trials = sa.table(
        "farm_trials", *map(sa.column, ("id", "task_id", "status", "energy_j")), sa.column("conditions", sa.JSON)
    )
    likely = sa.select(tasks.c.id, tasks.c.spec).where(sa.cast(tasks.c.spec, sa.Text).contains("energy"))
    for task_id, spec in connection.execute(likely).all():
        if spec.get("measure", {}).get("objective") != "energy":
            continue
        connection.execute(sa.update(tasks).where(tasks.c.id == task_id).values(objective="energy"))
        timed = sa.select(trials.c.id, trials.c.conditions).where(trials.c.task_id == task_id, trials.c.status == "ok")
        rows = [
            {"trial": trial_id, "energy_j": typical(conditions["joules"])}
            for trial_id, conditions in connection.execute(timed).all()
            if conditions.get("joules")
        ]
        if rows:
            connection.execute(sa.update(trials).where(trials.c.id == sa.bindparam("trial")), rows)

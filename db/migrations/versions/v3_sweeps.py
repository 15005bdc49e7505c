"""Format 3: sweeps, and what each found for each task."""

import sqlalchemy as sa
from alembic import op

revision = "3"
down_revision = "2"


def upgrade() -> None:
    trial_id = sa.BigInteger().with_variant(sa.Integer, "sqlite")
    op.create_table(
        "farm_sweeps",
        sa.Column("id", sa.Integer, primary_key=True),
        sa.Column("key", sa.Text, nullable=False),
        sa.Column("name", sa.Text, nullable=False),
        sa.Column("host", sa.Text, nullable=False),
        sa.Column("started_at", sa.DateTime(timezone=True), nullable=False),
        sa.Column("seen_at", sa.DateTime(timezone=True), nullable=False),
        sa.Column("spent_s", sa.Double, nullable=False),
        sa.Column("outcome", sa.Text, nullable=False),
        sa.Column("exit_status", sa.Integer),
        sa.Column("devices", sa.JSON, nullable=False),
        sa.Column("problems", sa.JSON, nullable=False),
        sa.Column("policy", sa.JSON),
    )
    # Alembic would add the constraint in a statement of its own, which SQLite lacks.
    op.execute("ALTER TABLE farm_runs ADD COLUMN sweep_id INTEGER REFERENCES farm_sweeps (id)")
    op.create_table(
        "farm_sweep_results",
        sa.Column("task_id", sa.Integer, sa.ForeignKey("farm_tasks.id"), primary_key=True, autoincrement=False),
        sa.Column("sweep_id", sa.Integer, sa.ForeignKey("farm_sweeps.id"), primary_key=True, autoincrement=False),
        sa.Column("trial_id", trial_id, sa.ForeignKey("farm_trials.id"), nullable=False),
        sa.Column("default_trial_id", trial_id, sa.ForeignKey("farm_trials.id")),
        sa.Column("verdict", sa.Text, nullable=False),
        sa.Column("previous_time_ms", sa.Double),
        sa.Column("ratio", sa.Double),
        sa.Column("compared", sa.Text),
        sa.Column("noise", sa.Double, nullable=False),
        sa.Column("changed", sa.JSON, nullable=False),
    )

"""Format 4: what a task read, what its winner was checked on, earlier winners, and regressions that stay open."""

import sqlalchemy as sa
from alembic import op

revision = "4"
down_revision = "3"


def upgrade() -> None:
    trial_id = sa.BigInteger().with_variant(sa.Integer, "sqlite")
    added = {
        "farm_tasks": ("reads", "opened"),
        "farm_winners": ("coverage", "origin"),
        "farm_sweep_results": ("unresolved",),
    }
    for table, names in added.items():
        for name in names:
            op.add_column(table, sa.Column(name, sa.JSON))
    op.create_table(
        "farm_past_winners",
        sa.Column("trial_id", trial_id, sa.ForeignKey("farm_trials.id"), primary_key=True, autoincrement=False),
        sa.Column("task_id", sa.Integer, sa.ForeignKey("farm_tasks.id"), nullable=False, index=True),
        sa.Column("default_trial_id", trial_id, sa.ForeignKey("farm_trials.id")),
        sa.Column("build", sa.JSON, nullable=False),
        sa.Column("coverage", sa.JSON),
        sa.Column("origin", sa.JSON),
        sa.Column("files", sa.Text, nullable=False),
    )
    op.create_table(
        "farm_past_files",
        sa.Column("files", sa.Text, primary_key=True),
        sa.Column("name", sa.Text, primary_key=True),
        sa.Column("content", sa.LargeBinary, nullable=False),
    )
    json_object = "json_object" if op.get_bind().dialect.name == "sqlite" else "json_build_object"
    op.execute(
        f"""
        UPDATE farm_sweep_results
        SET unresolved = {json_object}(
            'found', sweep_id, 'previous_time_ms', previous_time_ms, 'ratio', ratio, 'compared', compared
        )
        WHERE verdict = 'regression'
        """
    )

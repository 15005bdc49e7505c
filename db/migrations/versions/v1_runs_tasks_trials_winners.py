"""Format 1: runs, tasks, trials and winners."""

import sqlalchemy as sa
from alembic import op

revision = "1"
down_revision = None


def _required(kind: sa.types.TypeEngine[object] | type, *names: str) -> list[sa.Column[object]]:
    return [sa.Column(name, kind, nullable=False) for name in names]


def upgrade() -> None:
    trial_id = sa.BigInteger().with_variant(sa.Integer, "sqlite")
    op.create_table(
        "farm_runs",
        sa.Column("id", sa.Integer, primary_key=True),
        *_required(sa.Text, "kernel", "strategy"),
        sa.Column("seed", sa.BigInteger, nullable=False),
        sa.Column("options", sa.JSON, nullable=False),
        sa.Column("host", sa.Text, nullable=False),
        sa.Column("started_at", sa.DateTime(timezone=True), nullable=False),
        sa.Column("ended_at", sa.DateTime(timezone=True)),
        sa.Column("outcome", sa.Text),
    )
    op.create_table(
        "farm_tasks",
        sa.Column("id", sa.Integer, primary_key=True),
        sa.Column("key", sa.Text, nullable=False, unique=True),
        sa.Column("kernel", sa.Text, nullable=False, index=True),
        *_required(sa.Text, "version", "target"),
        sa.Column("shape", sa.JSON, nullable=False),
        *_required(sa.Text, "device", "device_kind", "arch", "driver", "toolchain"),
        *_required(sa.JSON, "limits", "spec"),
        sa.Column("flops", sa.Double),
        sa.Column("bytes", sa.Double),
        sa.Column("last_run_id", sa.Integer, sa.ForeignKey("farm_runs.id"), nullable=False),
    )
    op.create_table(
        "farm_trials",
        sa.Column("id", trial_id, primary_key=True),
        sa.Column("uid", sa.Text, nullable=False, unique=True),
        sa.Column("run_id", sa.Integer, sa.ForeignKey("farm_runs.id"), nullable=False, index=True),
        sa.Column("task_id", sa.Integer, sa.ForeignKey("farm_tasks.id"), nullable=False),
        *_required(sa.JSON, "config", "transforms"),
        sa.Column("purpose", sa.Text, nullable=False),
        sa.Column("strategy", sa.Text),
        sa.Column("status", sa.Text, nullable=False),
        sa.Column("error", sa.Text),
        sa.Column("evidence", sa.Text, nullable=False),
        sa.Column("time_ms", sa.Double),
        sa.Column("spread_ms", sa.Double),
        sa.Column("samples_ms", sa.JSON, nullable=False),
        sa.Column("code", sa.Text),
        *_required(sa.JSON, "resources", "conditions"),
        sa.Column("features", sa.JSON),
        sa.Column("created_at", sa.DateTime(timezone=True), nullable=False),
        sa.Index("ix_farm_trials_task", "task_id", "id"),
    )
    op.create_table(
        "farm_winners",
        sa.Column("task_id", sa.Integer, sa.ForeignKey("farm_tasks.id"), primary_key=True, autoincrement=False),
        sa.Column("trial_id", trial_id, sa.ForeignKey("farm_trials.id"), nullable=False),
        sa.Column("default_trial_id", trial_id, sa.ForeignKey("farm_trials.id")),
        sa.Column("build", sa.JSON, nullable=False),
    )
    op.create_table(
        "farm_winner_files",
        sa.Column("task_id", sa.Integer, sa.ForeignKey("farm_tasks.id"), primary_key=True, autoincrement=False),
        sa.Column("name", sa.Text, primary_key=True),
        sa.Column("content", sa.LargeBinary, nullable=False),
    )
    op.execute(
        """
        CREATE VIEW farm_log AS
        SELECT t.id, t.run_id AS run, k.kernel, k.version, k.shape, k.device, k.driver, k.toolchain,
               t.config, t.transforms, t.purpose, t.status, t.time_ms, t.spread_ms, t.samples_ms,
               t.evidence, t.error, t.resources, t.features, t.conditions, t.strategy, r.seed, t.created_at
        FROM farm_trials t JOIN farm_tasks k ON k.id = t.task_id JOIN farm_runs r ON r.id = t.run_id
        """
    )

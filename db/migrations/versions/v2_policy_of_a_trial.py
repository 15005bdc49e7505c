"""Format 2: a trial names the policy that proposed it."""

import sqlalchemy as sa
from alembic import op

revision = "2"
down_revision = "1"


def upgrade() -> None:
    op.add_column("farm_trials", sa.Column("policy", sa.Text))
    # Postgres will not drop a view that a user's own view reads, and SQLite cannot replace one.
    is_sqlite = op.get_bind().dialect.name == "sqlite"
    if is_sqlite:
        op.execute("DROP VIEW IF EXISTS farm_log")
    op.execute(
        f"""
        CREATE {"" if is_sqlite else "OR REPLACE"} VIEW farm_log AS
        SELECT t.id, t.run_id AS run, k.kernel, k.version, k.shape, k.device, k.driver, k.toolchain,
               t.config, t.transforms, t.purpose, t.status, t.time_ms, t.spread_ms, t.samples_ms,
               t.evidence, t.error, t.resources, t.features, t.conditions, t.strategy, r.seed, t.created_at,
               t.policy
        FROM farm_trials t JOIN farm_tasks k ON k.id = t.task_id JOIN farm_runs r ON r.id = t.run_id
        """
    )

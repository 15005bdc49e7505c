"""Format 5: each training of a kernel's predictor, and imported configs that have no times."""

import sqlalchemy as sa
from alembic import op

revision = "5"
down_revision = "4"


def upgrade() -> None:
    op.create_table(
        "farm_predictors",
        sa.Column("id", sa.Integer, primary_key=True),
        sa.Column("kernel", sa.Text, nullable=False, index=True),
        sa.Column("sweep_id", sa.Integer, sa.ForeignKey("farm_sweeps.id")),
        sa.Column("created_at", sa.DateTime(timezone=True), nullable=False),
        sa.Column("settings", sa.JSON, nullable=False),
        sa.Column("evidence", sa.Text, nullable=False),
        sa.Column("tasks", sa.Integer, nullable=False),
        sa.Column("trials", sa.Integer, nullable=False),
        sa.Column("held_out", sa.Integer, nullable=False),
        sa.Column("held_out_by", sa.Text, nullable=False),
        sa.Column("loss", sa.Double, nullable=False),
        sa.Column("nearest_loss", sa.Double, nullable=False),
    )
    op.create_table(
        "farm_starting_points",
        sa.Column("id", sa.Integer, primary_key=True),
        sa.Column("uid", sa.Text, nullable=False, unique=True),
        sa.Column("run_id", sa.Integer, sa.ForeignKey("farm_runs.id"), nullable=False),
        sa.Column("kernel", sa.Text, nullable=False, index=True),
        sa.Column("device", sa.Text, nullable=False),
        sa.Column("shape", sa.JSON, nullable=False),
        sa.Column("variable", sa.Text),
        sa.Column("size", sa.BigInteger, nullable=False),
        sa.Column("config", sa.JSON, nullable=False),
    )

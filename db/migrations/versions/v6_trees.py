"""Format 6: the trees that serve ranges of shapes."""

import sqlalchemy as sa
from alembic import op

revision = "6"
down_revision = "5"


def upgrade() -> None:
    op.create_table(
        "farm_trees",
        sa.Column("task_id", sa.Integer, sa.ForeignKey("farm_tasks.id"), primary_key=True, autoincrement=False),
        sa.Column("run_id", sa.Integer, sa.ForeignKey("farm_runs.id"), nullable=False),
        sa.Column("tree", sa.JSON, nullable=False),
    )
    op.create_table(
        "farm_tree_files",
        sa.Column("task_id", sa.Integer, sa.ForeignKey("farm_tasks.id"), primary_key=True, autoincrement=False),
        sa.Column("name", sa.Text, primary_key=True),
        sa.Column("content", sa.LargeBinary, nullable=False),
    )

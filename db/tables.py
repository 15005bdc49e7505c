"""The schema. docs/store.md describes it for users; any change to it needs a migration.

Every name starts with `farm_`, since a database may be shared with Optuna and others.
"""

from sqlalchemy import (
    JSON,
    BigInteger,
    Column,
    DateTime,
    Double,
    ForeignKey,
    Index,
    Integer,
    LargeBinary,
    MetaData,
    Table,
    Text,
)

FORMAT_VERSION = "7"  # the newest migration
VERSION_TABLE = "farm_format"
IMPORTED = "imported"  # the version, and the kind of device, of a task that was read from a file

metadata = MetaData()

sweeps = Table(
    "farm_sweeps",
    metadata,
    Column("id", Integer, primary_key=True),
    Column("key", Text, nullable=False),
    Column("name", Text, nullable=False),
    Column("host", Text, nullable=False),
    Column("started_at", DateTime(timezone=True), nullable=False),
    Column("seen_at", DateTime(timezone=True), nullable=False),
    Column("spent_s", Double, nullable=False),
    Column("outcome", Text, nullable=False),
    Column("exit_status", Integer),
    Column("devices", JSON, nullable=False),
    Column("problems", JSON, nullable=False),
    Column("policy", JSON(none_as_null=True)),
    Column("progress", JSON(none_as_null=True)),
)

runs = Table(
    "farm_runs",
    metadata,
    Column("id", Integer, primary_key=True),
    Column("kernel", Text, nullable=False),
    Column("strategy", Text, nullable=False),
    Column("seed", BigInteger, nullable=False),
    Column("options", JSON, nullable=False),
    Column("host", Text, nullable=False),
    Column("started_at", DateTime(timezone=True), nullable=False),
    Column("ended_at", DateTime(timezone=True)),
    Column("outcome", Text),
    Column("sweep_id", ForeignKey(sweeps.c.id), index=True),
    Column("seen_at", DateTime(timezone=True)),
    Column("progress", JSON(none_as_null=True)),
)

tasks = Table(
    "farm_tasks",
    metadata,
    Column("id", Integer, primary_key=True),
    Column("key", Text, nullable=False, unique=True),
    Column("kernel", Text, nullable=False, index=True),
    Column("version", Text, nullable=False),
    Column("target", Text, nullable=False),
    Column("shape", JSON, nullable=False),
    Column("device", Text, nullable=False),
    Column("device_kind", Text, nullable=False),
    Column("arch", Text, nullable=False),
    Column("driver", Text, nullable=False),
    Column("toolchain", Text, nullable=False),
    Column("limits", JSON, nullable=False),
    Column("spec", JSON, nullable=False),
    Column("flops", Double),
    Column("bytes", Double),
    Column("last_run_id", ForeignKey(runs.c.id), nullable=False),
    Column("reads", JSON(none_as_null=True)),
    Column("opened", JSON(none_as_null=True)),
    Column("objective", Text, nullable=False, server_default="time"),
)

_TRIAL_ID = BigInteger().with_variant(Integer, "sqlite")  # SQLite numbers only INTEGER keys

trials = Table(
    "farm_trials",
    metadata,
    Column("id", _TRIAL_ID, primary_key=True),
    Column("uid", Text, nullable=False, unique=True),
    Column("run_id", ForeignKey(runs.c.id), nullable=False, index=True),
    Column("task_id", ForeignKey(tasks.c.id), nullable=False),
    Column("config", JSON, nullable=False),
    Column("transforms", JSON, nullable=False),
    Column("purpose", Text, nullable=False),
    Column("strategy", Text),
    Column("status", Text, nullable=False),
    Column("error", Text),
    Column("evidence", Text, nullable=False),
    Column("time_ms", Double),
    Column("spread_ms", Double),
    Column("samples_ms", JSON, nullable=False),
    Column("code", Text),
    Column("resources", JSON, nullable=False),
    Column("features", JSON(none_as_null=True)),
    Column("conditions", JSON, nullable=False),
    Column("created_at", DateTime(timezone=True), nullable=False),
    Column("policy", Text),
    Column("energy_j", Double),
    Index("ix_farm_trials_task", "task_id", "id"),
)

# Kept up to date with the trials, so that `farm best` need not read them.
winners = Table(
    "farm_winners",
    metadata,
    Column("task_id", ForeignKey(tasks.c.id), primary_key=True, autoincrement=False),
    Column("trial_id", _TRIAL_ID, ForeignKey(trials.c.id), nullable=False),
    Column("default_trial_id", _TRIAL_ID, ForeignKey(trials.c.id)),
    Column("build", JSON, nullable=False),
    Column("coverage", JSON(none_as_null=True)),
    Column("origin", JSON(none_as_null=True)),
)

winner_files = Table(
    "farm_winner_files",
    metadata,
    Column("task_id", ForeignKey(tasks.c.id), primary_key=True, autoincrement=False),
    Column("name", Text, primary_key=True),
    Column("content", LargeBinary, nullable=False),
)

# The winners that later runs have replaced, for when such a run is forgotten.
past_winners = Table(
    "farm_past_winners",
    metadata,
    Column("trial_id", _TRIAL_ID, ForeignKey(trials.c.id), primary_key=True, autoincrement=False),
    Column("task_id", ForeignKey(tasks.c.id), nullable=False, index=True),
    Column("default_trial_id", _TRIAL_ID, ForeignKey(trials.c.id)),
    Column("build", JSON, nullable=False),
    Column("coverage", JSON(none_as_null=True)),
    Column("origin", JSON(none_as_null=True)),
    Column("files", Text, nullable=False),
)

# A winner has the same files in sweep after sweep, so they are kept once, under a digest.
past_files = Table(
    "farm_past_files",
    metadata,
    Column("files", Text, primary_key=True),
    Column("name", Text, primary_key=True),
    Column("content", LargeBinary, nullable=False),
)

# What serves a range of shapes. `tree` has the binaries too, but for their files.
trees = Table(
    "farm_trees",
    metadata,
    Column("task_id", ForeignKey(tasks.c.id), primary_key=True, autoincrement=False),
    Column("run_id", ForeignKey(runs.c.id), nullable=False),
    Column("tree", JSON, nullable=False),
)

tree_files = Table(
    "farm_tree_files",
    metadata,
    Column("task_id", ForeignKey(tasks.c.id), primary_key=True, autoincrement=False),
    Column("name", Text, primary_key=True),
    Column("content", LargeBinary, nullable=False),
)

sweep_results = Table(
    "farm_sweep_results",
    metadata,
    Column("task_id", ForeignKey(tasks.c.id), primary_key=True, autoincrement=False),
    Column("sweep_id", ForeignKey(sweeps.c.id), primary_key=True, autoincrement=False),
    Column("trial_id", _TRIAL_ID, ForeignKey(trials.c.id), nullable=False),
    Column("default_trial_id", _TRIAL_ID, ForeignKey(trials.c.id)),
    Column("verdict", Text, nullable=False),
    Column("previous_time_ms", Double),
    Column("ratio", Double),
    Column("compared", Text),
    Column("noise", Double, nullable=False),
    Column("changed", JSON, nullable=False),
    Column("unresolved", JSON(none_as_null=True)),
    Column("gain", Double),
    Column("gain_over", Text),
)

# Each training of what `farm best --predict` asks. The latest of a kernel spares it a fit, and all show its progress.
predictors = Table(
    "farm_predictors",
    metadata,
    Column("id", Integer, primary_key=True),
    Column("kernel", Text, nullable=False, index=True),
    Column("sweep_id", ForeignKey(sweeps.c.id)),
    Column("created_at", DateTime(timezone=True), nullable=False),
    Column("settings", JSON, nullable=False),
    Column("evidence", Text, nullable=False),
    Column("tasks", Integer, nullable=False),
    Column("trials", Integer, nullable=False),
    Column("held_out", Integer, nullable=False),
    Column("held_out_by", Text, nullable=False),
    Column("loss", Double, nullable=False),
    Column("nearest_loss", Double, nullable=False),
)

# Imported configs that have no times, and so are no trials.
starting_points = Table(
    "farm_starting_points",
    metadata,
    Column("id", Integer, primary_key=True),
    Column("uid", Text, nullable=False, unique=True),
    Column("run_id", ForeignKey(runs.c.id), nullable=False),
    Column("kernel", Text, nullable=False, index=True),
    Column("device", Text, nullable=False),
    Column("shape", JSON, nullable=False),
    Column("variable", Text),
    Column("size", BigInteger, nullable=False),
    Column("config", JSON, nullable=False),
)

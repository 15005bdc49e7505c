"""Run by Alembic, on the connection that `upgrade` gives it."""

from alembic import context

from farm.db.tables import VERSION_TABLE

context.configure(
    connection=context.config.attributes["connection"], version_table=VERSION_TABLE, transactional_ddl=True
)
context.run_migrations()

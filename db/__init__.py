"""The store: SQLAlchemy tables, Alembic migrations and queries, on SQLite or Postgres."""

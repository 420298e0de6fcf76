"""A model as a query for SQLite, DuckDB and PostgreSQL."""

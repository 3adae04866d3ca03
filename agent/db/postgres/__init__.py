"""The PostgreSQL backend. Nothing here is imported when the database is SQLite."""

"""The store on PostgreSQL. Nothing here is imported while it is on SQLite."""

"""Background jobs that embed and describe events. They are kept in the store until they succeed."""

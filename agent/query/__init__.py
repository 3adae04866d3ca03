"""The typed filter, and the questions and rules that are built on it."""

"""Parses questions, rules and searches into typed values. It uses no database and no model."""

"""Parses questions and rules written in English into typed values. It uses no database and no model."""

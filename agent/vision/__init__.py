"""Describes events and answers yes/no questions about images."""

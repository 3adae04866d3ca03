"""Runs Gatepost for half an hour while faults are injected."""

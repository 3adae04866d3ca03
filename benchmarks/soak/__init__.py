"""Runs Gatepost for half an hour while things go wrong around it."""

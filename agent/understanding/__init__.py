"""Reads sentences: with the parser, and with a model where the parser cannot."""

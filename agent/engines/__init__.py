"""Engines other than the built-in one: which there are, which task goes to which, and how each has done."""

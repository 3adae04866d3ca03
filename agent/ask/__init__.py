"""Answers questions. Code computes every time and count, and models only look at images."""

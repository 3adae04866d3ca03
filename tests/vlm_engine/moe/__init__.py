"""Tests of expert streaming."""

"""Tests of prefill and decode."""

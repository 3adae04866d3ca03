"""Collects Gatepost's current problems into one health report."""

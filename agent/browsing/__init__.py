"""Browsing what is stored: lists of events and alerts, timelines, and deleting events."""

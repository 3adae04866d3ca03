"""Retention: decides how long footage and events are kept, and removes the rest."""

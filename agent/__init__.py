"""Gatepost's application logic: the database, events, model jobs, search, questions and alerts."""

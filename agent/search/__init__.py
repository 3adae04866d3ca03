"""Finds events by what their images show and what their descriptions say."""

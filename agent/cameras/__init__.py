"""Setting cameras up, from the command line or the dashboard."""

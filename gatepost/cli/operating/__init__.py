"""The commands that keep an installation: its settings, its service and its backups."""

"""Scheduled jobs: digests, periodic checks, the nightly review, retention and the backup."""

"""Routes for what the cameras see and saw."""

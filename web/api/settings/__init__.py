"""Routes for how Gatepost is set up."""

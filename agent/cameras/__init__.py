"""Camera settings, as the command line and the dashboard change them."""

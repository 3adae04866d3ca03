"""Who may use the dashboard and the API."""

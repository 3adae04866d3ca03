"""From words to a query. It is policy only: no store, and a model only in `rewording`."""

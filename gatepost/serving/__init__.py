"""`gatepost serve`: the server, and the three processes that it keeps running."""

"""`gatepost serve`: the server, and the three child processes that it keeps running."""

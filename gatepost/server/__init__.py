"""`gatepost serve`: the server and its three child processes."""


# MERGED
# `gatepost serve`: the server, and the three processes that it keeps running.


# MERGED
# Shares the model that is in memory with other programs.

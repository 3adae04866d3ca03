"""How a command gets its work done, in its own process or by a running `serve`."""


# MERGED
# What commands ask for, in a form that is the same in this process and through a running `serve`.


# MERGED
# The owner-only Unix socket over which commands reach a running `serve`.

"""Model calls: the requests, their handlers, and the engine that each goes to."""

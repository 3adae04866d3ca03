"""What Gatepost knows: the store, model jobs, search and answers."""

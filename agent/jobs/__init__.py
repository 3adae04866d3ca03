"""Work for the models: who runs it, in what order, and the durable record of what is owed."""

"""From a query to an answer. Code finds every time and count, and models only look at pictures."""

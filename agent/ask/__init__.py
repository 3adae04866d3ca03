"""Questions: words become a typed query, code finds the facts, and the facts become an answer."""

"""Authentication: users, passwords, sessions and API tokens."""

"""Rules, and the alerts that they raise: one for each visit."""

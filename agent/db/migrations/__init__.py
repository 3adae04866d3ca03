"""The history of the format. A released migration is never edited."""

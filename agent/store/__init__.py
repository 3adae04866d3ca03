"""The database and the media folder. docs/storage.md states what holds between them."""

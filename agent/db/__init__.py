"""The database, and the files in the media folder that its rows name."""

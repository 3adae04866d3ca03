"""What is kept, for how long, and removing the rest."""

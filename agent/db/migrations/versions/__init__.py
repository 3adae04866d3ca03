"""One file a migration, named vNNNN_subject.py, where NNNN is its revision."""

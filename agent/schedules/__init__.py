"""Work that runs by the clock: digests, standing checks, the nightly review, retention and the backup."""

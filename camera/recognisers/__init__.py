"""Recognisers: models that say more about a tracked object than the detector does."""

"""Real servers, mocks and builders that tests and benchmarks share."""

"""Going through what is stored: pages of events, a day at a glance, and activity over time."""

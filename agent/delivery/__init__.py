"""Gets alerts and digests to the owner: through Apprise, and over MQTT."""

"""Sends alerts and digests to the owner, through Apprise and MQTT."""

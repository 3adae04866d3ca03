"""Time phrases, and the spans that they mean in the site's zone."""

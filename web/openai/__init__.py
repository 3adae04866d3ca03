"""The OpenAI-compatible chat API, through which other programs can use the model."""

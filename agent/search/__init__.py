"""Finding events by what their pictures show and their descriptions say."""

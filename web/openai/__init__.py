"""The model, for other programs, behind the part of OpenAI's API that chat clients use."""

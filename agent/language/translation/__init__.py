"""Turns Spanish, German and French sentences into the English words that the parser reads."""

from agent.language.translation.translator import Translation, load_glossaries, translate

__all__ = ["Translation", "load_glossaries", "translate"]

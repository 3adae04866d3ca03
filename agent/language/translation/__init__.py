"""Turns Spanish, German and French sentences into the English words that the parser reads."""

from agent.language.translation.translator import Translation, translate

__all__ = ["Translation", "translate"]

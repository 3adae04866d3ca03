"""The result of one request."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Generation:
    text: str
    tokens: list[int]
    """The ids behind `text`, without the one that ended it."""
    prompt_tokens: int
    """Includes the pictures' tokens and the chat template's."""
    prefill_tps: float
    """Prompt tokens over the time to the first new token, the vision tower included."""
    decode_tps: float
    """The rate after the first new token; 0 if there was no second."""
    total_s: float
    """From preparing the pictures to the last token. Loading and queueing are left out."""
    kv_bytes: int
    """What the key-value cache had allocated at the end."""

"""Makes a tiny random model give a chosen answer."""

from vlm_engine.generation.request import DecodeRequest
from vlm_engine.generation.sequence import OutputProcessor


def steer(monkeypatch, text):
    """Gives each next token of `text`, and then the end token, by far the best logit."""
    choose = OutputProcessor.choose

    def steered(output, logits):
        detokenizer = output._detokenizer
        remaining = detokenizer.encode(text)[len(output.tokens) :]
        logits[(remaining or detokenizer._end_tokens)[0]] += 1000
        return choose(output, logits)

    monkeypatch.setattr(OutputProcessor, "choose", steered)
    monkeypatch.setattr(DecodeRequest, "is_greedy", False)  # Or the backend would choose the tokens.

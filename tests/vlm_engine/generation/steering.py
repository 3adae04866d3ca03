"""Makes a tiny model want to say something."""

from vlm_engine.generation.sequence import ChatSequence


def steer(monkeypatch, text):
    """Each next token of `text`, and then the end, gets by far the best score. Anything else still runs."""
    take = ChatSequence.take

    def steered(reply, logits):
        prompt_encoder, logits = reply._kit.model.prompt_encoder, logits.copy()
        wanted = prompt_encoder.tokenizer.encode(text, add_special_tokens=False)[
            len(reply._transcript.tokens) :
        ]
        logits[(wanted or prompt_encoder.end_tokens)[0]] += 1000
        return take(reply, logits)

    monkeypatch.setattr(ChatSequence, "take", steered)

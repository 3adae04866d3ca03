"""Makes a tiny model want to say something."""

from vlm_engine.chatting.reply import Reply


def steer(monkeypatch, text):
    """Each next token of `text`, and then the end, gets by far the best score. Anything else still runs."""
    take = Reply.take

    def steered(reply, logits):
        prompter, logits = reply._kit.model.prompter, logits.copy()
        wanted = prompter.tokenizer.encode(text, add_special_tokens=False)[len(reply._transcript.tokens) :]
        logits[(wanted or prompter.end_tokens)[0]] += 1000
        return take(reply, logits)

    monkeypatch.setattr(Reply, "take", steered)

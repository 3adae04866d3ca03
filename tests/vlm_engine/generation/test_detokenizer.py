"""From tokens to the text that a caller sees."""

import pytest
from transformers import AutoTokenizer

from tests.support.tiny_models import make_checkpoint
from vlm_engine.generation.detokenizer import Detokenizer, IncrementalDetokenizer
from vlm_engine.reasoning import ReasoningFilter, close_open_reasoning, strip_reasoning

ANSWERS = [
    (" A van. ", "A van."),
    ("<think>Is it a cat?</think>\n\nA van.", "A van."),
    ("<|channel>thought\nHm.<channel|>A café, 門 and 🚐", "A café, 門 and 🚐"),
    ("A van. <think>No, wait", "A van."),
    ("<think>a</think>One [THINK]b</think>[/THINK]two", "One two"),
    ("1 < 2 and 3 <thin", "1 < 2 and 3 <thin"),
]


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    """It has a token for each byte, and special ones for <think> and </think>."""
    return AutoTokenizer.from_pretrained(make_checkpoint(tmp_path_factory.mktemp("model"), "llama"))


def transcribe(tokenizer, text, **options):
    pieces = []
    transcript = IncrementalDetokenizer(Detokenizer(tokenizer), pieces.append, **options)
    for token in tokenizer.encode(text):
        transcript.add(token)
    return transcript.finish(), "".join(pieces)


@pytest.mark.parametrize(("written", "answer"), ANSWERS)
def test_thoughts_are_dropped_wherever_the_text_is_cut(written, answer):
    for cut in range(len(written)):
        sieve = ReasoningFilter()
        assert sieve.add(written[:cut]) + sieve.add(written[cut:]) + sieve.finish() == answer


@pytest.mark.parametrize(("written", "answer"), ANSWERS)
def test_the_pieces_add_up_to_the_answer(tokenizer, written, answer):
    assert transcribe(tokenizer, written) == (answer, answer)


def test_a_thought_that_was_never_opened_is_no_part_of_a_whole_answer():
    assert strip_reasoning("Let me see.</think>A van.") == "A van."


def test_json_may_quote_a_marker(tokenizer):
    text = '{"sign": "[THINK] bike"}'
    assert transcribe(tokenizer, text, is_data=True) == (text, text)


def test_a_template_that_opens_a_thought_has_it_closed():
    assert close_open_reasoning("assistant\n<think>\n") == "assistant\n<think>\n</think>\n\n"
    assert close_open_reasoning("<think>\n\n</think>\n\n") == "<think>\n\n</think>\n\n"

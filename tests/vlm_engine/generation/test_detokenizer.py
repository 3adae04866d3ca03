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


def detokenize(tokenizer, text, **options):
    pieces = []
    incremental = IncrementalDetokenizer(Detokenizer(tokenizer, []), pieces.append, **options)
    for token in tokenizer.encode(text):
        incremental.add(token)
    return incremental.finish(), "".join(pieces)


@pytest.mark.parametrize(("generated", "answer"), ANSWERS)
def test_reasoning_is_removed_wherever_the_text_is_split(generated, answer):
    for cut in range(len(generated)):
        stream = ReasoningFilter()
        assert stream.add(generated[:cut]) + stream.add(generated[cut:]) + stream.finish() == answer


@pytest.mark.parametrize(("generated", "answer"), ANSWERS)
def test_the_pieces_add_up_to_the_answer(tokenizer, generated, answer):
    assert detokenize(tokenizer, generated) == (answer, answer)


def test_reasoning_with_no_start_tag_is_removed_from_a_whole_answer():
    assert strip_reasoning("Let me see.</think>A van.") == "A van."


def test_json_may_contain_a_reasoning_tag(tokenizer):
    text = '{"sign": "[THINK] bike"}'
    assert detokenize(tokenizer, text, is_verbatim=True) == (text, text)


def test_reasoning_that_a_template_opens_is_closed():
    assert close_open_reasoning("assistant\n<think>\n") == "assistant\n<think>\n</think>\n\n"
    assert close_open_reasoning("<think>\n\n</think>\n\n") == "<think>\n\n</think>\n\n"

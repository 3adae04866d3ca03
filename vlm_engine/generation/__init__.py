"""Runs requests on a model backend. Start at `runner.py`.

request.py      checks a request, before any model is loaded
runner.py       the path that every request takes: wait for a slot, prefill, decode
prefill.py      runs prompts through the model, with a prefix cache
batch.py        the decode loop, with continuous batching and speculation
sequence.py     the state of one answer, built on `sampling.py` and `detokenizer.py`

A request is a generator, which yields wherever `vlm_engine.scheduler` may pause or cancel it.
"""

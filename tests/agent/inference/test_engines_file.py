"""`engines.json` is read as editors save it."""

import pytest

from agent.errors import StoreError
from agent.inference.schemas import EnginesConfig
from common.json_file import JsonFile


def test_engines_may_have_a_byte_order_mark_and_damage_has_a_line(tmp_path):
    path = tmp_path / "engines.json"
    text = '{"engines": {"near": {\n"url": "http://127.0.0.1:9/v1",\n"model": "a", "key": "s3cret"}}}'
    path.write_text(text, "utf-8-sig")
    assert JsonFile(path, EnginesConfig, StoreError).read().engines["near"].model == "a"
    path.write_text(text.replace('"model"', '"modle"'), "utf-8-sig")
    with pytest.raises(StoreError, match=r"line 3, engines\.near\.modle: there is no such key") as caught:
        JsonFile(path, EnginesConfig, StoreError).read()
    assert "s3cret" not in str(caught.value)

import numpy as np
import pytest
from PIL import Image, ImageDraw

from vlm_engine import embeddings, hub
from vlm_engine.embeddings import Embedder
from vlm_engine.errors import ModelError

TEXTS = ["a red circle", "a blue circle", "a red square"]


@pytest.fixture(scope="module")
def embedder():
    return Embedder()


def drawing(shape, colour, mode="RGB"):
    image = Image.new("RGB", (320, 300), "white")
    getattr(ImageDraw.Draw(image), shape)((70, 60, 250, 240), fill=colour)
    return image.convert(mode)


@pytest.mark.real_models
def test_each_image_matches_only_its_own_text(embedder):
    images = embedder.embed_images(
        [drawing("ellipse", "red"), drawing("ellipse", "blue", "P"), drawing("rectangle", "red", "RGBA")]
    )
    texts = embedder.embed_texts(TEXTS)
    assert (images.shape, images.dtype, texts.dtype) == ((3, 768), np.float32, np.float32)
    assert np.linalg.norm([*images, *texts], axis=1) == pytest.approx(1, abs=1e-5)
    logits = embedder.logit_scale * images @ texts.T + embedder.logit_bias
    assert (logits > 0).tolist() == np.eye(3, dtype=bool).tolist()


@pytest.mark.real_models
def test_any_text_can_be_embedded_and_case_does_not_count(embedder):
    lower, upper, *odd = embedder.embed_texts(["a red van", "A Red VAN", "", "word " * 2000, "\udcff 玄関"])
    assert np.array_equal(lower, upper)
    assert np.linalg.norm(odd, axis=1) == pytest.approx(1, abs=1e-5)
    assert embedder.embed_texts([]).shape == embedder.embed_images([]).shape == (0, 768)


@pytest.mark.real_models
def test_fixed_texts_need_no_model_the_second_time(embedder, monkeypatch):
    expected = embedder.embed_texts(TEXTS)
    embedder.embed_fixed_texts(TEXTS)
    monkeypatch.setattr(embeddings, "open_session", lambda *_, **__: pytest.fail("an encoder was loaded"))
    assert Embedder().embed_fixed_texts(TEXTS[::-1]) == pytest.approx(expected[::-1], abs=1e-5)


def test_nothing_is_fetched_until_it_is_needed(monkeypatch):
    def offline(name):
        raise ModelError(f"Cannot download {name}")

    monkeypatch.setattr(hub, "fetch", offline)
    embedder = Embedder()
    with pytest.raises(ModelError, match="Cannot download google/siglip2"):
        embedder.embed_texts(TEXTS)
    with pytest.raises(TypeError, match="not one string"):
        embedder.embed_texts("a red van")

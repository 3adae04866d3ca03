"""The System page offers larger models with their sizes."""

from web.host import Model, Models


def test_an_offered_model_has_its_size_and_a_button(admin, host, monkeypatch):
    facts = {"role": "vision", "in_use": False, "downloaded": False, "note": ""}
    listed = [
        Model(model="maker/too-big", download_bytes=70 * 10**9, **facts),
        Model(model="maker/better", download_bytes=5_900_000_000, offered=True, **facts),
    ]
    monkeypatch.setattr(
        host, "models", lambda: Models(models=listed, chosen=None, chosen_large=None, overridden=False)
    )
    offers = admin.get("/system").text.partition('id="offered-models"')[2].partition("</ul>")[0]
    assert "A download of 5.9 GB" in offers
    assert """data-body='{"model": "maker/better"}'""" in offers
    assert "too-big" not in offers

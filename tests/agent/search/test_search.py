from datetime import timedelta

import numpy as np
import pytest

from agent.db import vectors as sketches
from agent.db.events import remove_event
from agent.db.tables import EventRow, ImageRow
from agent.db.vectors import most_similar, put_vectors
from agent.errors import BadInput
from agent.inference.handlers import LocalInference
from agent.inference.requests import Priority
from agent.query.filter import Filter
from agent.search.engine import TermHits, fuse, word_scores
from camera.types import Label
from tests.agent.fakes import START, jpeg, make_event, make_video
from tests.agent.live import sql
from vlm_engine.embeddings import Embedder


@pytest.fixture
def agent(site, agent, video):
    site.script = [
        make_event(2, 7, "person", frames=["grey", "grey", "red"]),
        make_event(12, 16, "dog", crop="green"),
        make_event(22, 26, "truck", frames=["blue"]),
    ]
    agent.analyze(video, describe=False)
    return agent


def found(matches):
    return [(match.event_id, (match.at - START) / timedelta(seconds=1)) for match in matches.results]


def test_the_best_image_gives_the_event_and_the_moment(site, agent):
    matches = agent.search("something red")
    assert (found(matches)[0], matches.results[0].camera, matches.warnings) == ((1, 4), "porch", [])
    assert sorted(match.event_id for match in matches.results) == [1, 2, 3]
    assert found(agent.search("green", limit=1)) == [(2, 12.5)]
    assert site.models.calls[-1] == ("embed_text", Priority.INTERACTIVE)


@pytest.mark.parametrize(("text", "event_id"), [("Dogs", 2), ("an animal", 2), ("lorry", 3), ("people", 1)])
def test_words_decide_between_images_that_match_alike(agent, text, event_id):
    assert agent.search(text).results[0].event_id == event_id


def test_a_new_description_is_searchable(site, agent, tmp_path):
    site.script = [make_event(2, 7, "person")]
    [event] = agent.analyze(make_video(tmp_path / "hall.mp4", 10, shade=99)).events
    site.models.fail("embed_text")
    assert [match.event_id for match in agent.search("raincoats").results] == [event.id]


def test_without_the_embedder_it_says_so_and_searches_words(site, agent):
    site.models.fail("embed_text")
    matches = agent.search("green dog")
    assert found(matches) == [(2, 12.5)]
    assert matches.warnings == ["only descriptions and labels were searched: the model is not downloaded"]


def test_vectors_of_another_model_are_not_compared(site, agent):
    site.models.model = "other"
    matches = agent.search("red")
    assert matches.results == []
    assert "other" in matches.warnings[0]


def test_an_event_that_is_not_embedded_yet_is_found_by_words(site, agent, tmp_path):
    site.models.fail("embed_pictures")
    site.script = [make_event(2, 7, "cat")]
    [event] = agent.analyze(make_video(tmp_path / "hall.mp4", 10, shade=99), describe=False).events
    matches = agent.search("cat")
    assert matches.results[0].event_id == event.id
    assert matches.warnings == ["events that can be found only by their words so far: 1"]


def test_small_chunks_and_few_candidates_find_the_same_best(agent, monkeypatch):
    monkeypatch.setattr("agent.db.vectors.SCAN_ROWS", 2)
    monkeypatch.setattr("agent.search.engine.MIN_CANDIDATES", 1)
    assert found(agent.search("red", limit=1)) == [(1, 4)]


def test_any_text_is_data(agent):
    for odd in [
        '"',
        "NEAR(",
        "AND OR NOT",
        "labels:*",
        "-^{}",
        "'; DROP TABLE events; --",
        "🐕",
        "\0\udcff",
        "犬",
    ]:
        assert agent.search(f"{odd} dog").results[0].event_id == 2
        assert len(agent.search(odd).results) == 3
    assert len(agent.search(" ".join(f"w{n}" for n in range(500))[:2000], limit=10**30).results) == 3


@pytest.mark.parametrize(
    ("text", "limit", "cause"), [(" ", 5, "empty"), ("x" * 2001, 5, "2,000"), ("dog", 0, "limit")]
)
def test_bad_searches_are_refused_by_name(agent, text, limit, cause):
    with pytest.raises(BadInput, match=cause):
        agent.search(text, limit=limit)


def test_a_common_word_does_not_outweigh_the_image():
    def order(with_coat):
        terms = [TermHits(90, np.array([1, 2])), TermHits(len(with_coat), np.array(with_coat, np.int64))]
        return fuse({1: 0.02, 2: 0.10, 3: 0.12}, dict(zip(*word_scores(terms, num_events=100), strict=True)))

    assert (order([]), order([2])) == ([3, 2, 1], [2, 3, 1])


@pytest.mark.real_models
@pytest.mark.only_on("sqlite")
def test_the_real_embedder_finds_the_frame(site, video):
    site.models = LocalInference(None, Embedder(), None, None, None)
    site.script = [
        make_event(2, 7, "car", frames=["blue", "red"]),
        make_event(12, 16, "car", frames=["green"]),
    ]
    with site.open() as agent:
        assert agent.analyze(video, describe=False).recording.warnings == []
        assert found(agent.search("plain red", limit=1)) == [(1, 3)]
        assert found(agent.search("plain green", limit=1)) == [(2, 12)]


def test_the_words_and_the_flags_narrow_a_search(site, agent, tmp_path):
    site.script = [make_event(2, 7, "car", frames=["red"])]
    agent.analyze(make_video(tmp_path / "hall.mp4", 10, shade=99), start=START - timedelta(days=1))

    def ids(text, **filters):
        return sorted(match.event_id for match in agent.search(text, filters=Filter(**filters)).results)

    assert ids("red") == ids("red at night") == [1, 2, 3, 4]
    assert ids("red yesterday") == ids("red in the hall") == ids("red", cameras=["Hall"]) == [4]
    assert (ids("red", labels=[Label.DOG]), ids("red on the porch yesterday")) == ([2], [])
    assert agent.search("red in the hall").cameras == ["hall"]
    assert ids("red except in the hall") == ids("red", except_cameras=["hall"]) == [1, 2, 3]
    assert agent.search("red in the hall yesterday").understood == ["Cameras: hall", "When: Sun 1 Mar 2026"]
    overruled = agent.search("red in the hall", filters=Filter(cameras=["porch"]))
    assert (overruled.cameras, "was not used" in overruled.warnings[0]) == (["porch"], True)
    with pytest.raises(BadInput, match="cannot use except_names"):
        ids("red", except_names=["our car"])


def test_search_by_image_or_by_event(site, agent, tmp_path):
    site.script = [make_event(2, 7, "cat", crop="blue"), make_event(12, 16, "cat", crop="green")]
    agent.analyze(make_video(tmp_path / "hall.mp4", 20, shade=99), describe=False)
    assert found(agent.similar(jpeg("red"), limit=1)) == [(1, 4)]
    assert [match.event_id for match in agent.similar(2).results] == [5, 4]
    assert agent.similar(2, filters=Filter(except_labels=["cat"])).results == []


@pytest.mark.only_on("sqlite")
def test_the_binary_index_finds_what_a_full_scan_does_and_drops_removed_events(site, agent, monkeypatch):
    monkeypatch.setattr(sketches, "BLOCK_VECTORS", 100)
    chance = np.random.default_rng(0)
    vectors = chance.standard_normal((1050, 200)).astype(np.float32) + 2 * np.eye(200)[0] * 9
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
    with agent._database.write() as session:
        pictures = [
            ImageRow(event_id=1 + n % 3, kind="frame", rank=9, taken_at=START, file="") for n in range(1050)
        ]
        session.add_all(pictures)
        session.flush()
        put_vectors(session, [each.id for each in pictures], "wide", vectors)
        while sketches.update_index(session):
            pass
        for at in (0, 500, 1049):
            query = (vectors[at] - vectors.mean(axis=0) + 0.1 * chance.standard_normal(200)).astype(
                np.float32
            )
            assert (
                most_similar(session, "wide", query, None, 2)[0].image_id
                == pictures[np.argmax(vectors @ query)].id
            )
            assert {
                each.event_id for each in most_similar(session, "wide", query, np.array([2, 7, 8]), 2)
            } == {2}
        remove_event(session, session.get_one(EventRow, 1))
        while sketches.update_index(session):
            pass
    assert sql(site, "SELECT sum(count), count(*) FROM sketches") == [(666, 10)]

"""Where SQLite and PostgreSQL differ, the database layer behaves the same on both."""

import random

import numpy as np
import pytest
from sqlmodel import select

from agent.db import filters
from agent.db.cameras import camera_names, ensure_camera
from agent.db.events import set_description
from agent.db.tables import EmbeddingRow, EventRow, ImageRow
from agent.db.vectors import most_similar, put_vectors
from agent.retention.report import used_bytes
from tests.agent.fakes import START


@pytest.fixture
def database(agent, video):
    agent.analyze(video, describe=False)
    return agent._database


def test_a_read_sees_one_state_whatever_is_written_meanwhile(database):
    with database.read() as reading:
        before = camera_names(reading)
        with database.write() as writing:
            ensure_camera(writing, "yard")
        assert camera_names(reading) == before
    with database.read() as reading:
        assert len(camera_names(reading)) == 2


def test_names_sort_by_their_characters_and_not_by_a_locale(agent):
    names = ["a b", "a-z", "a_a", "ab", "z", "é"]
    with agent._database.write() as session:
        for name in reversed(names):
            ensure_camera(session, name)
    assert agent.camera_names() == names


def test_numbers_past_32_bits_stay_integers(agent, database):
    with database.write() as session:
        session.get_one(EventRow, 1).size_bytes = 2**40
        used = used_bytes(session)
    assert (type(used), used > 2**40) == (int, True)
    assert len(agent.events(limit=2**40)) == len(agent.events(limit=10**30)) == 3


def test_words_match_whatever_their_accents_case_endings_and_punctuation(database):
    with database.write() as session:
        set_description(session, 2, "ÉMILE ran off, carrying red/blue boxes to the café.Then\0gone", "model")
        for word in ("emile", "émile", "off", "carry", "blue", "box", "cafe", "then", "gone"):
            assert filters.match_any_word(session, [word]).tolist() == [2], word
        assert filters.match_any_word(session, ["caf", "!", "a:*"]).tolist() == [1, 3]
        assert filters.match_any_word(session, ["absent", "persons"]).tolist() == [1, 2, 3]


def test_a_conversation_can_have_the_longest_id(agent, database):
    chance = random.Random(0)
    longest = "".join(chr(chance.randrange(0x4E00, 0x9FFF)) for _ in range(2000))
    assert agent.ask("how many people came", conversation=longest).count == 4


def test_a_filtered_search_finds_its_best_matches_however_many_others_are_better(database):
    vectors = np.random.default_rng(0).standard_normal((600, 768)).astype(np.float32)
    vectors[:590] += 3 * np.eye(768, dtype=np.float32)[0] * 9
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
    with database.write() as session:
        images = [
            ImageRow(event_id=1 if n < 590 else 2, kind="frame", rank=9, taken_at=START, file="")
            for n in range(600)
        ]
        session.add_all(images)
        session.flush()
        put_vectors(session, [each.id for each in images], "wide", vectors)
        # More events than a statement may have parameters.
        found = most_similar(session, "wide", vectors[0], np.arange(2, 70_000), 1)
        stored = session.exec(select(EmbeddingRow.vector).filter_by(picture_id=images[0].id)).one()
    cosines = vectors[590:] @ vectors[0]
    best = np.argsort(-cosines)[:6]
    assert [each.image_id for each in found] == [images[590 + n].id for n in best]
    assert [each.cosine for each in found] == pytest.approx(cosines[best], abs=1e-6)
    assert stored == vectors[0].tobytes()

import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import numpy as np
import pytest

from agent.db.tables import ImageRow
from agent.inference.handlers import LocalInference
from agent.inference.requests import EmbedImages, EmbedText, Priority
from agent.jobs.queue import MAX_ATTEMPTS
from agent.jobs.runner import MAX_EMBEDDED, select_images_to_embed
from tests.agent.fakes import CAPTION, VISITS, jpeg
from tests.support.waiting import wait_until
from vlm_engine import ModelError, scheduler


def drain(agent):
    while agent._jobs.run_next():
        pass


@pytest.mark.parametrize("error", [ModelError("out of memory"), RuntimeError("out of\nmemory")])
def test_a_failing_model_loses_no_event_and_is_tried_later(site, agent, video, error):
    site.models.fail("generate", error)
    analysis = agent.analyze(video)
    assert [event.described_by for event in analysis.events] == ["tracks"] * 3
    [warning] = analysis.recording.warnings
    assert "3 of 3 events" in warning
    assert "out of memory" in warning
    assert site.models.count("generate") == 2
    site.models.broken.clear()
    drain(agent)
    assert agent.backlog().pending == 2
    site.now += timedelta(minutes=1)
    drain(agent)
    assert {CAPTION in event.description for event in agent.events()} == {True}
    assert agent.backlog().model_dump() == {"pending": 0, "failed": 0, "last_error": None}


def test_a_job_that_a_shutdown_cuts_short_is_no_failure(site, agent, video, monkeypatch, caplog):
    def stopped(*_):
        stop.set()
        raise ModelError("The engine process was stopped")

    site.models.fail("generate")
    agent.analyze(video)
    site.now += timedelta(minutes=1)
    caplog.clear()
    stop = threading.Event()
    monkeypatch.setattr(site.models, "generate", stopped)
    with agent.running_jobs(stop):
        wait_until(stop.is_set)
    assert agent.backlog().pending == 3
    assert "was stopped" not in caplog.text + str(agent.backlog().last_error)


def test_retries_are_bounded_until_the_file_is_analysed_again(site, agent, video):
    site.script = VISITS[:1]
    site.models.fail("embed_pictures")
    assert agent.analyze(video).events[0].description == CAPTION
    for _ in range(MAX_ATTEMPTS + 3):
        site.now += timedelta(days=2)
        drain(agent)
    assert site.models.count("embed_pictures") == MAX_ATTEMPTS
    assert agent.backlog().model_dump() == {
        "pending": 0,
        "failed": 1,
        "last_error": "the model is not downloaded",
    }
    site.models.broken.clear()
    assert agent.analyze(video).recording.warnings == []
    assert agent.backlog().failed == 0


def test_a_job_that_always_ends_its_process_runs_out_of_attempts(site, agent, video):
    site.script = VISITS[:1]
    site.models.fail("generate", SystemExit())
    with pytest.raises(SystemExit):
        agent.analyze(video)
    for _ in range(MAX_ATTEMPTS - 1):
        site.now += timedelta(days=2)
        with pytest.raises(SystemExit):
            agent._jobs.run_next()
    assert agent.backlog().model_dump() == {
        "pending": 0,
        "failed": 1,
        "last_error": "it was interrupted every time",
    }


def test_nonsense_from_the_model_is_not_shown_or_asked_for_again(site, agent, video):
    site.models.caption = ""
    assert {event.described_by for event in agent.analyze(video).events} == {"tracks"}
    num_calls = len(site.models.calls)
    agent.analyze(video)
    assert len(site.models.calls) == num_calls


def test_the_backlog_survives_a_restart_and_drains_in_the_background(site, video):
    site.models.fail("generate")
    with site.open() as agent:
        agent.analyze(video)
    site.models.broken.clear()
    site.now += timedelta(hours=1)
    with site.open() as agent:
        with agent.running_jobs():
            wait_until(lambda: agent.backlog().pending == 0)
        assert {CAPTION in event.description for event in agent.events()} == {True}
    assert "jobs" not in [thread.name for thread in threading.enumerate()]


def test_an_import_and_the_background_share_the_jobs(site, agent, video, monkeypatch):
    monkeypatch.setattr("agent.jobs.runner.IDLE_S", 0.001)
    with agent.running_jobs():
        analysis = agent.analyze(video)
    assert {CAPTION in event.description for event in analysis.events} == {True}
    assert site.models.count("embed_pictures") == 3


def test_an_interactive_request_runs_between_the_images_of_an_event():
    class SlowEmbedder:
        model = "slow"

        def prepare(self, for_texts):
            assert threading.current_thread().name != "models"

        def embed_images(self, images):
            if images:
                served.append("image")
                release.wait()
            return np.zeros((len(images), 3))

        def embed_texts(self, texts):
            served.extend(texts)

    served, release = [], threading.Event()
    inference = LocalInference(None, SlowEmbedder(), None, None, None)
    with ThreadPoolExecutor(3) as pool:
        try:
            event = pool.submit(
                inference.submit, EmbedImages([jpeg("red")] * 2, priority=Priority.DESCRIPTION)
            )
            wait_until(lambda: served)
            pool.submit(inference.submit, EmbedText("scheduled", priority=Priority.SCHEDULED))
            pool.submit(inference.submit, EmbedText("person", priority=Priority.INTERACTIVE))
            wait_until(lambda: scheduler.num_jobs() == 3)
        finally:
            release.set()
    assert served == ["image", "person", "image", "scheduled"]
    assert event.result().vectors.shape == (2, 3)


def test_a_busy_event_embeds_a_bounded_spread_of_images():
    frames = [ImageRow(kind="frame", rank=rank) for rank in range(12)]
    crops = [ImageRow(kind="crop", rank=rank, track_id=track) for rank in range(3) for track in range(60)]
    chosen = select_images_to_embed(frames + crops, event_s=600)
    assert len(chosen) == MAX_EMBEDDED
    assert len({image.track_id for image in chosen if image.kind == "crop"}) == MAX_EMBEDDED - 12
    assert [image.kind for image in select_images_to_embed(frames + crops, event_s=2)] == [
        "frame",
        "crop",
    ] * 3

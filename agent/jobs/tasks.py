"""What each kind of job does. Doing one twice leaves the store as doing it once does."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain, zip_longest

from agent.describe import describe
from agent.footage.pictures import masked_activity
from agent.jobs.executor import Executor
from agent.site import Site
from agent.store.activities import load_activity, picture_rows, redescribe, shots_of
from agent.store.events import event_row
from agent.store.sidecars import write_sidecar
from agent.store.sketches import tidy_sketches
from agent.store.tables import JobKind, JobRow, PictureKind, PictureRow
from agent.store.vectors import put_vectors

MIN_EMBEDDED = 6
MAX_EMBEDDED = 48
SECONDS_PER_EMBEDDED = 2.5
# A person who is waiting gets the models after at most this many pictures.
EMBEDDED_AT_ONCE = 4


def worth_embedding(pictures: Sequence[PictureRow], event_s: float) -> list[PictureRow]:
    """Frames and crops by turns, the best first, up to a number that grows with the event's length.

    `pictures` come in order of rank, so every track gets one crop before any gets a second.
    """
    frames = [picture for picture in pictures if picture.kind == PictureKind.FRAME]
    crops = [picture for picture in pictures if picture.kind == PictureKind.CROP]
    budget = min(MIN_EMBEDDED + int(event_s / SECONDS_PER_EMBEDDED), MAX_EMBEDDED)
    return [picture for picture in chain(*zip_longest(frames, crops)) if picture is not None][:budget]


def caption(
    executor: Executor, priority: int, prompts: Sequence[str], picture: bytes, max_tokens: int
) -> list[str]:
    """With its first two arguments bound, a `Captioner`."""
    return [each.text for each in executor.generate_each(prompts, [picture], max_tokens, priority)]


@dataclass(frozen=True, slots=True)
class Tasks:
    """No transaction is open while a model runs."""

    site: Site
    executor: Executor

    def do(self, job: JobRow) -> None:
        {JobKind.EMBED: self._embed, JobKind.DESCRIBE: self._describe}[JobKind(job.kind)](job)

    def _embed(self, job: JobRow) -> None:
        with self.site.database.read() as session:
            event = event_row(session, job.event_id)
            chosen = worth_embedding(
                picture_rows(session, event.id), (event.end_at - event.start_at).total_seconds()
            )
            stored = load_activity(session, self.site.media, event.id)
            shown = masked_activity(self.site, session, event.id, stored)
        masked = {old: new for (_, old), (_, new) in zip(shots_of(stored), shots_of(shown), strict=True)}
        for first in range(0, len(chosen), EMBEDDED_AT_ONCE):
            batch = chosen[first : first + EMBEDDED_AT_ONCE]
            made = self.executor.embed_pictures(
                [masked[self.site.media.read(picture.file)] for picture in batch], job.priority
            )
            with self.site.database.write() as session:
                put_vectors(session, [picture.id for picture in batch], made.model, made.vectors)
        with self.site.database.write() as session:
            tidy_sketches(session)

    def _describe(self, job: JobRow) -> None:
        with self.site.database.read() as session:
            activity = masked_activity(self.site, session, job.event_id)
        description = describe(activity, partial(caption, self.executor, job.priority))
        with self.site.database.write() as session:
            redescribe(session, job.event_id, description.text, "model" if description.by_model else "tracks")
            write_sidecar(session, self.site.media, event_row(session, job.event_id))

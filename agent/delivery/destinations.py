"""Where messages go, and how that has been going."""

import io

from PIL import Image, ImageDraw
from sqlmodel import Session, col, func, select

from agent.alerts.results import Destination
from agent.alerts.rule import Severity
from agent.delivery.mqtt import FAULT_NOTE, URL_NOTE, Broker
from agent.delivery.sending import send_at_least_text, without_secrets
from agent.errors import BadInput, NotFound
from agent.limits import checked_text
from agent.site import Site
from agent.store.alert_tables import DestinationRow, MessageRow
from agent.store.notes import read_note, write_note

MOST_DESTINATIONS = 20


class Destinations:
    def __init__(self, site: Site) -> None:
        self._site = site

    def add(self, url: str, least_severity: Severity = Severity.INFO, *, digests: bool = True) -> Destination:
        """Adding an address again changes what it gets."""
        shown = without_secrets(url := checked_text(url, "address"))
        with self._site.database.write() as session:
            row = session.exec(select(DestinationRow).where(DestinationRow.url == url)).first()
            if row is None and len(_all(session)) >= MOST_DESTINATIONS:
                raise BadInput(f"there may be at most {MOST_DESTINATIONS} destinations")
            row = row or DestinationRow(url=url, shown_url=shown, least_severity=least_severity)
            row.least_severity, row.wants_digests = least_severity, digests
            session.add(row)
            session.flush()
            return _described(session, row)

    def all(self) -> list[Destination]:
        with self._site.database.read() as session:
            return [_described(session, row) for row in _all(session)]

    def remove(self, key: int) -> None:
        with self._site.database.write() as session:
            session.delete(_all(session, key)[0])

    def test(self, key: int | None = None) -> dict[int, str | None]:
        """Sends to each at once, past snooze and quiet hours. Returns what went wrong, by id."""
        with self._site.database.read() as session:
            if not (urls := {row.id: row.url for row in _all(session, key)}):
                raise BadInput("there is no destination yet: add one with gatepost notify add")
        message = "Gatepost test", "Alerts will arrive here.", Severity.INFO, [_test_picture()]
        return {key: send_at_least_text(url, *message).error for key, url in urls.items()}

    def set_broker(self, url: str | None) -> None:
        if url is not None:
            Broker.of(url := checked_text(url, "address"))
        with self._site.database.write() as session:
            write_note(session, URL_NOTE, url)
            write_note(session, FAULT_NOTE, None)

    def broker(self) -> tuple[str | None, str | None]:
        """Its address without the password, and what is wrong with it."""
        with self._site.database.read() as session:
            url = read_note(session, URL_NOTE)
            return str(Broker.of(url)) if url else None, read_note(session, FAULT_NOTE)


def _test_picture() -> bytes:
    """Alerts have pictures, so a test without one would pass where they fail."""
    picture = Image.new("RGB", (640, 360), "darkslategrey")
    ImageDraw.Draw(picture).text((320, 180), "Snapshots will show here.", anchor="mm", font_size=40)
    picture.save(file := io.BytesIO(), "JPEG")
    return file.getvalue()


def _all(session: Session, key: int | None = None) -> list[DestinationRow]:
    rows = [
        row
        for row in session.exec(select(DestinationRow).order_by(col(DestinationRow.id)))
        if key in (None, row.id)
    ]
    if key is not None and not rows:
        raise NotFound(f"there is no destination {key}")
    return rows


def _described(session: Session, row: DestinationRow) -> Destination:
    ours = col(MessageRow.destination_id) == row.id
    counts = dict(
        session.exec(select(MessageRow.state, func.count()).where(ours).group_by(MessageRow.state)).all()
    )
    tried = (
        select(MessageRow.last_error)
        .where(ours, MessageRow.attempts > 0)
        .order_by(col(MessageRow.due_at).desc())
    )
    return Destination(
        id=row.id,
        url=row.shown_url,
        least_severity=Severity(row.least_severity),
        digests=row.wants_digests,
        pending=counts.get("pending", 0),
        failed=counts.get("failed", 0),
        last_error=session.exec(tried.limit(1)).first(),
    )

"""Adds, removes and tests the destinations of messages, and reports their problems."""

import io
import logging
from collections.abc import Iterator
from datetime import datetime

from PIL import Image, ImageDraw
from sqlmodel import Session, col, func, select, update

from agent.context import AppContext
from agent.db.alert_tables import DestinationRow, MessageRow
from agent.db.database import read_meta, write_meta
from agent.errors import BadInput, NotFound, StoreError
from agent.health.report import Problem
from agent.notifications.channels import TEXT_ONLY, open_channel, send_with_fallback
from agent.notifications.fault_queue import read_routing, save_routing
from agent.notifications.mqtt import ERROR_KEY, URL_KEY, MqttBroker
from agent.notifications.outbox import HELD, read_preferences
from agent.notifications.schemas import Destination
from agent.query.rule import Severity
from agent.validation import validate_name, validate_text
from camera.names import fold
from common.text import as_sentence, format_weekday_time

log = logging.getLogger(__name__)

MAX_DESTINATIONS = 20


class DestinationService:
    def __init__(self, ctx: AppContext) -> None:
        self._ctx = ctx

    def add(
        self,
        url: str,
        least_severity: Severity = Severity.INFO,
        *,
        digests: bool = True,
        name: str | None = None,
    ) -> Destination:
        """Adds a destination. If its URL is already there, its options are updated."""
        url = validate_text(url, "address")
        shown = open_channel(url).redacted_url
        with self._ctx.database.write() as session:
            row = session.exec(select(DestinationRow).where(DestinationRow.url == url)).first()
            if row is None and len(_destination_rows(session)) >= MAX_DESTINATIONS:
                raise BadInput(f"there may be at most {MAX_DESTINATIONS} destinations")
            row = row or DestinationRow(url=url, shown_url=shown, least_severity=least_severity)
            row.least_severity, row.wants_digests = least_severity, digests
            if name:
                row.name = _unused_name(session, name, row)
            session.add(row)
            session.flush()
            save_routing(self._ctx.media.data, read_routing(session))
            return _to_destination(session, row)

    def rename(self, destination_id: int, name: str | None) -> Destination:
        """Sets the name by which rules can choose a destination. An empty name removes it."""
        with self._ctx.database.write() as session:
            [row] = _destination_rows(session, destination_id)
            row.name = _unused_name(session, name, row) if name else None
            return _to_destination(session, row)

    def all(self) -> list[Destination]:
        with self._ctx.database.read() as session:
            return [_to_destination(session, row) for row in _destination_rows(session)]

    def remove(self, destination_id: int) -> None:
        with self._ctx.database.write() as session:
            session.delete(_destination_rows(session, destination_id)[0])
            save_routing(self._ctx.media.data, read_routing(session))

    def test(self, destination_id: int | None = None) -> dict[int, str | None]:
        """Sends a test message now, ignoring snooze and quiet hours. Returns each error, by id."""
        with self._ctx.database.read() as session:
            rows = _destination_rows(session, destination_id)
        if not rows:
            raise BadInput("there is no destination yet: add one with gatepost notify add")
        message = "Gatepost test", "Alerts will arrive here.", Severity.INFO, [_test_image()]
        errors = {row.id: send_with_fallback(row.url, *message).error for row in rows}
        try:
            with self._ctx.database.write() as session:
                for key, failure in errors.items():
                    if failure is None:
                        _clear_errors(session, key, self._ctx.clock())
        except StoreError as error:
            log.warning("The test's result could not be stored: %s", error)
        return errors

    def problems(self) -> Iterator[Problem]:
        """The health check for destinations and the MQTT broker."""
        destinations, (_, broker_error) = self.all(), self.broker()
        with self._ctx.database.read() as session:
            snoozed_until = read_preferences(session).snoozed_until
        text_only = [each for each in destinations if (each.last_error or "").startswith(TEXT_ONLY)]
        if failing := [each for each in destinations if each.last_error and each not in text_only]:
            yield Problem(
                component="destinations",
                kind="destination_failing",
                level="error",
                summary=f"Alerts are not reaching {', '.join(each.label for each in failing)}",
                detail=" ".join(
                    f"{each.label}: {each.pending} waiting, {each.failed} failed. "
                    + as_sentence(each.last_error or "")
                    for each in failing
                ),
                remedy="Check this machine's connection and the address. Then send a test from the "
                f"Notifications page, or run: gatepost notify test {failing[0].id}",
            )
        for each in text_only:
            remedy = "Allow attachments on that server (ntfy: attachment-cache-dir), then send a test."
            summary = f"Alerts reach {each.label} without their pictures"
            yield _notice("pictures_refused", summary, remedy, as_sentence(each.last_error or ""))
        if not destinations and self._ctx.camera_configs():
            remedy = "Add a destination on the Notifications page, or run: gatepost notify add APPRISE_URL"
            yield _notice("no_destination", "Alerts are sent nowhere", remedy)
        if snoozed_until and snoozed_until > self._ctx.clock():
            summary = (
                f"Alerts are snoozed until {format_weekday_time(snoozed_until.astimezone(self._ctx.zone))}"
            )
            yield _notice("snoozed", summary, "To end that, run: gatepost notify snooze off")
        if broker_error:
            yield Problem(
                component="destinations",
                kind="mqtt_failing",
                level="warning",
                summary="The MQTT broker is not being updated",
                detail=f"{broker_error}.",
                remedy="Check the broker and its password.",
            )

    def set_broker(self, url: str | None) -> None:
        if url is not None:
            MqttBroker.parse(url := validate_text(url, "address"))
        with self._ctx.database.write() as session:
            write_meta(session, URL_KEY, url)
            write_meta(session, ERROR_KEY, None)

    def broker_url(self) -> str | None:
        """Returns the broker's full URL. It contains the password, so never display it."""
        with self._ctx.database.read() as session:
            return read_meta(session, URL_KEY)

    def broker(self) -> tuple[str | None, str | None]:
        """Returns the broker's URL without its password, and its latest error."""
        with self._ctx.database.read() as session:
            url = read_meta(session, URL_KEY)
            return str(MqttBroker.parse(url)) if url else None, read_meta(session, ERROR_KEY)


def _notice(kind: str, summary: str, remedy: str, detail: str = "") -> Problem:
    return Problem(
        component="destinations", kind=kind, level="notice", summary=summary, detail=detail, remedy=remedy
    )


def _clear_errors(session: Session, destination_id: int, now: datetime) -> None:
    """Clears the errors of a destination that works again, and makes its retries due now."""
    messages = update(MessageRow).where(col(MessageRow.destination_id) == destination_id)
    session.exec(messages.where(col(MessageRow.last_error).is_not(None)).values(last_error=None))
    session.exec(
        messages.where(col(MessageRow.state) == "pending", col(MessageRow.attempts) > 0).values(due_at=now)
    )


def _test_image() -> bytes:
    """Draws an image for the test message, which could otherwise succeed where real alerts fail."""
    image = Image.new("RGB", (640, 360), "darkslategrey")
    ImageDraw.Draw(image).text((320, 180), "Snapshots will show here.", anchor="mm", font_size=40)
    image.save(file := io.BytesIO(), "JPEG")
    return file.getvalue()


def _destination_rows(session: Session, destination_id: int | None = None) -> list[DestinationRow]:
    """Returns every destination, or only the one with this id."""
    every = session.exec(select(DestinationRow).order_by(col(DestinationRow.id)))
    rows = [row for row in every if destination_id in (None, row.id)]
    if destination_id is not None and not rows:
        raise NotFound(f"there is no destination {destination_id}")
    return rows


def _unused_name(session: Session, name: str, row: DestinationRow) -> str:
    name = validate_name(name, "destination's name")
    if name.isdecimal():
        raise BadInput("a destination's name cannot be a number, which would look like its id")
    for other in _destination_rows(session):
        if other.id != row.id and fold(other.name or "") == fold(name):
            raise BadInput(f"destination {other.id} is already named {other.name}")
    return name


def _to_destination(session: Session, row: DestinationRow) -> Destination:
    is_for_row = col(MessageRow.destination_id) == row.id
    by_state = select(MessageRow.state, func.count()).where(is_for_row).group_by(MessageRow.state)
    counts = dict(session.exec(by_state).all())
    errors = select(MessageRow.last_error).where(is_for_row, MessageRow.attempts > 0)
    return Destination(
        id=row.id,
        name=row.name,
        url=row.shown_url,
        least_severity=Severity(row.least_severity),
        digests=row.wants_digests,
        pending=counts.get("pending", 0) + counts.get(HELD, 0),
        failed=counts.get("failed", 0),
        last_error=session.exec(errors.order_by(col(MessageRow.due_at).desc()).limit(1)).first(),
    )

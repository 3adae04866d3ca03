"""Raises one alert for each time that a camera cannot be watched, and says when it is back."""

from dataclasses import dataclass
from datetime import datetime, timedelta

from sqlmodel import Session, col, select

from agent.alerts.preferences import read_preferences
from agent.alerts.rule import Rule, Severity, is_within
from agent.alerts.sentinel import enabled_rules
from agent.delivery.outbox import Notice, post
from agent.results import CameraStatus
from agent.site import Site
from agent.status import camera_status
from agent.store.alert_tables import AlertRow, RuleRow
from agent.store.cameras import ensure_camera

STEADY = timedelta(seconds=30)
"""A camera that comes back for less than this is still out."""
STARTING_S = 300
"""What Gatepost's own faults get at least, since a first start downloads models."""
_FAULTS = {
    "offline": "is offline",
    "frozen": "has frozen",
    "covered": "is covered",
    "not_analysed": "is not being analysed",
    "down": "is not being recorded or watched",
}


@dataclass(frozen=True, slots=True)
class _Outage:
    since: datetime
    until: datetime


class Outages:
    def __init__(self, site: Site) -> None:
        self._site = site
        self._known: dict[str, _Outage] = {}

    def watch(self) -> None:
        now, cameras = self._site.clock(), camera_status(self._site)
        for name in (camera.name for camera in cameras if camera.state in _FAULTS):
            self._known[name] = _Outage(self._known[name].since if name in self._known else now, now)
        self._known = {name: each for name, each in self._known.items() if now - each.until < STEADY}
        with self._site.database.read() as session:
            has_open = session.exec(select(AlertRow.id).where(col(AlertRow.is_open).is_(True))).first()
        if self._known or has_open:
            with self._site.database.write() as session:
                for camera in cameras:
                    self._follow(session, camera, now)

    def _follow(self, session: Session, camera: CameraStatus, now: datetime) -> None:
        site, camera_id = self._site, ensure_camera(session, camera.name).id
        is_ours = (col(AlertRow.is_open).is_(True), col(AlertRow.camera_id) == camera_id)
        alert, outage = session.exec(select(AlertRow).where(*is_ours)).first(), self._known.get(camera.name)
        if alert and not outage:
            alert.is_open, at = False, f"{now.astimezone(site.zone):%a %H:%M:%S}."
            if alert.is_told:
                post(site, session, Notice(f"{camera.name} is back", at, Severity(alert.severity)))
        if not outage or camera.state not in _FAULTS:
            return
        for key, rule in enabled_rules(session).items():
            is_graver = alert is None or rule.severity.rank > Severity(alert.severity).rank
            if is_graver and self._is_due(session, rule, camera, now - outage.since):
                alert = alert or AlertRow(
                    kind="camera",
                    camera_id=camera_id,
                    start_at=outage.since,
                    title="",
                    severity="",
                    is_open=True,
                )
                alert.title, alert.severity = f"{camera.name} {_FAULTS[camera.state]}", rule.severity
                alert.reasons, alert.is_told = [*alert.reasons, session.get_one(RuleRow, key).text], False
        if alert and not alert.is_told:
            body = " ".join([f"Since {alert.start_at.astimezone(site.zone):%a %H:%M:%S}.", *camera.faults])
            alert.is_told = post(site, session, Notice(alert.title, body, Severity(alert.severity)))
            session.add(alert)

    def _is_due(self, session: Session, rule: Rule, camera: CameraStatus, lasted: timedelta) -> bool:
        least_s = STARTING_S if camera.state in ("not_analysed", "down") else 0
        return (
            rule.trigger == "camera"
            and rule.applies(camera.name, read_preferences(session).mode)
            and is_within(self._site.clock().astimezone(self._site.zone), rule.hours, rule.weekdays)
            and lasted.total_seconds() >= max(rule.dwell_s, least_s)
        )

"""An event's stored pictures, as a model may see them."""

from sqlmodel import Session

from agent.footage.cutting import privacy_of
from agent.site import Site
from agent.store.activities import load_activity
from agent.store.events import event_row
from agent.store.tables import CameraRow
from camera.activity import Activity
from camera.redaction import redact_activity


def masked_activity(site: Site, session: Session, event_id: int, stored: Activity | None = None) -> Activity:
    """A mask may have been drawn since the pictures were stored."""
    camera = session.get_one(CameraRow, event_row(session, event_id).camera_id)
    stored = stored or load_activity(session, site.media, event_id)
    return redact_activity(stored, privacy_of(site, session, camera.name))

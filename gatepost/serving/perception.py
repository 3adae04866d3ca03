"""The perception process, which holds the detector that every live camera shares."""

import threading
from functools import partial
from pathlib import Path

from camera.activity import Picture
from gatepost.models import Models
from gatepost.serving.child import SendReport
from gatepost.settings import Settings


class PerceptionWork:
    def __init__(self, make_models: type[Models], settings: Settings, feed: Path, report: SendReport) -> None:
        from camera.perception import Perception

        models = make_models(settings)
        self._perception = Perception(
            settings.data,
            feed,
            partial(models.detector, settings.detector),
            models.second_opinion(),
            report,
            decode_share=settings.decode_share,
        )

    def run(self, stop: threading.Event) -> None:
        self._perception.run(stop)

    def preview(self, key: str) -> Picture | None:
        return self._perception.preview(key)

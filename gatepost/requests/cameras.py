"""What commands ask of cameras, where the store is involved."""

from typing import TYPE_CHECKING

from gatepost.requests.base import Done, Message, OnProgress, Request

if TYPE_CHECKING:
    from gatepost.local import LocalService


class CameraName(Message):
    name: str


class RenameCameraRequest(Request[CameraName]):
    camera: str
    name: str
    merge: bool

    def do(self, service: "LocalService", on_progress: OnProgress) -> CameraName:
        return CameraName(name=service.agent.setup.rename(self.camera, self.name, merge=self.merge))


class RemoveCameraRequest(Request[CameraName]):
    camera: str

    def do(self, service: "LocalService", on_progress: OnProgress) -> CameraName:
        return CameraName(name=service.agent.setup.remove(self.camera))


class NoteRemovalRequest(Request[Done]):
    """For a camera that the command has already taken out of `cameras.json`."""

    name: str

    def do(self, service: "LocalService", on_progress: OnProgress) -> Done:
        service.agent.setup.note_removal(self.name)
        return Done()

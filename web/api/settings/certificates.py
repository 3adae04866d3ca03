"""Showing and accepting the TLS certificates of cameras."""

from pydantic import Field

from agent.cameras.certificates import CameraCertificates
from web.api.shapes import Body
from web.context import Context
from web.guards.access import Access, allow, api_routes

routes = api_routes("Cameras")


class TrustedCertificate(Body):
    fingerprint: str = Field(max_length=200, description="The `new_fingerprint` to accept.")


@routes.get("/cameras/{camera}/certificates")
@allow(Access.ADMIN)
def list_camera_certificates(context: Context, camera: str) -> CameraCertificates:
    """The pinned certificates. While one has a `new_fingerprint`, no password is sent to its address."""
    setup = context.agent.setup
    return setup.certificates.pinned(setup.config(camera))


@routes.post("/cameras/{camera}/trust")
def trust_camera_certificate(context: Context, camera: str, body: TrustedCertificate) -> CameraCertificates:
    """Accepts a changed certificate. The camera is connected again within a few seconds."""
    setup = context.agent.setup
    return setup.certificates.trust(setup.config(camera), body.fingerprint)

"""An ONVIF camera on loopback: its SOAP services, and its reply to a discovery probe."""

import base64
import hashlib
import re
import socketserver
from datetime import UTC, datetime
from http.server import ThreadingHTTPServer
from xml.sax.saxutils import escape

from tests.camera.sources.mocks import CHALLENGES, PASSWORD, Quiet, is_logged_in, serving

ONVIF = "http://www.onvif.org"
DEVICE, MEDIA, MEDIA2 = (f"{ONVIF}/{name}/wsdl" for name in ("ver10/device", "ver10/media", "ver20/media"))
# Token, lens and width.
PROFILES = [("tiny", "a", 320), ("main", "a", 1920), ("sub", "a", 640), ("other", "b", 3840)]
CLOCK_START = datetime(2001, 1, 1, 1, 2, 3, tzinfo=UTC)
# The page that a Hikvision recorder sends with its 401. It is well-formed XML, so zeep takes it for a fault.
ACCESS_ERROR = b"<html><head><title>Unauthorized</title></head><body><h2>Access Error: 401</h2></body></html>"
CLOCK = (
    "<m:SystemDateAndTime><t:DateTimeType>Manual</t:DateTimeType><t:DaylightSavings>false</t:DaylightSavings>"
    "<t:UTCDateTime><t:Time><t:Hour>1</t:Hour><t:Minute>2</t:Minute><t:Second>3</t:Second></t:Time>"
    "<t:Date><t:Year>2001</t:Year><t:Month>1</t:Month><t:Day>1</t:Day></t:Date></t:UTCDateTime>"
    "</m:SystemDateAndTime>"
)


def envelope(body, service=DEVICE):
    names = f'xmlns:s="http://www.w3.org/2003/05/soap-envelope" xmlns:t="{ONVIF}/ver10/schema"'
    names += f' xmlns:m="{service}" xmlns:e="{ONVIF}/ver10/error"'
    return f"<s:Envelope {names}><s:Body>{body}</s:Body></s:Envelope>".encode()


def text_of(tag, xml):
    found = re.search(rf"<(?:\w+:)?{tag}(?: [^>]*)?>([^<]*)", xml)
    return found[1] if found else ""


def has_valid_token(xml, camera):
    """Dated within five seconds of the camera's own clock, which is years behind."""
    created = text_of("Created", xml)
    digest = hashlib.sha1(base64.b64decode(text_of("Nonce", xml)) + (created + PASSWORD).encode()).digest()
    if text_of("Password", xml) != base64.b64encode(digest).decode():
        return False
    return abs((datetime.fromisoformat(created) - CLOCK_START).total_seconds() - camera.elapsed_s) <= 5


def profile(token, lens, width, *, is_new):
    source = f"<t:SourceToken>{lens}</t:SourceToken>"
    encoder = f"<t:Resolution><t:Width>{width}</t:Width><t:Height>360</t:Height></t:Resolution>"
    if is_new:
        inside = f"<m:VideoSource>{source}</m:VideoSource><m:VideoEncoder>{encoder}</m:VideoEncoder>"
        inside = f"<m:Name>{token}</m:Name><m:Configurations>{inside}</m:Configurations>"
    else:
        inside = f"<t:Name>{token}</t:Name><t:VideoSourceConfiguration>{source}</t:VideoSourceConfiguration>"
        inside += f"<t:VideoEncoderConfiguration>{encoder}</t:VideoEncoderConfiguration>"
    return f'<m:Profiles token="{token}">{inside}</m:Profiles>'


class _Soap(Quiet):
    def do_POST(self):
        xml, camera = self.rfile.read(int(self.headers["Content-Length"])).decode(), self.server
        action = re.search(r"Body><\w+:(\w+)", xml)[1]
        service = {"/onvif/device_service": DEVICE, "/media": MEDIA, "/media2": MEDIA2}.get(self.path)
        needs_login = action not in camera.open_actions
        camera.logins.append(text_of("Password", xml) or self.headers.get("Authorization", ""))
        if service is None or (service != DEVICE and camera.media_port):
            self.reply(404)
        elif needs_login and camera.digest and not self.has_digest():
            self.reply(401, ACCESS_ERROR, WWW_Authenticate=CHALLENGES["digest"], Content_Type="text/html")
        elif needs_login and not camera.digest and not has_valid_token(xml, camera):
            self.soap_fault("NotAuthorized")
        elif (action == "GetServices" and camera.age == "oldest") or (
            service == MEDIA2 and camera.media2_fails == action
        ):
            self.soap_fault("ActionNotSupported")
        elif service == MEDIA2 and isinstance(camera.media2_fails, int):
            self.reply(camera.media2_fails)
        else:
            body = f"<m:{action}Response>{self.answer(action, xml, service)}</m:{action}Response>"
            camera.elapsed_s += camera.delay_s if needs_login else 0
            self.reply(200, envelope(body, service), Content_Type="application/soap+xml")

    def has_digest(self):
        return is_logged_in(self.headers.get("Authorization", ""), "POST", "digest")

    def answer(self, action, xml, service):
        camera, is_new = self.server, service == MEDIA2
        # Another name for this machine, and a closed port: what a camera behind a router says of itself.
        origin = f"http://127.0.0.1:{camera.media_port}" if camera.media_port else "http://localhost:1"
        listed = {MEDIA2: "media2"} if camera.age == "new" else {MEDIA: "media"}
        uri = escape(camera.stream_url.format(text_of("ProfileToken", xml)))
        media = f"<t:Media><t:XAddr>{origin}/media</t:XAddr></t:Media>"
        profiles = [] if is_new and camera.media2_fails == "empty" else PROFILES
        return {
            "GetSystemDateAndTime": CLOCK,
            "GetServices": "".join(
                f"<m:Service><m:Namespace>{name}</m:Namespace><m:XAddr>{origin}/{path}</m:XAddr></m:Service>"
                for name, path in listed.items()
            ),
            "GetCapabilities": f"<m:Capabilities>{media}</m:Capabilities>",
            "GetProfiles": "".join(profile(*each, is_new=is_new) for each in profiles),
            "GetStreamUri": f"<m:Uri>{uri}</m:Uri>"
            if is_new
            else f"<m:MediaUri><t:Uri>{uri}</t:Uri></m:MediaUri>",
        }[action]

    def soap_fault(self, name):
        code = (
            f"<s:Code><s:Value>s:Sender</s:Value><s:Subcode><s:Value>e:{name}</s:Value></s:Subcode></s:Code>"
        )
        self.reply(400, envelope(f"<s:Fault>{code}<s:Reason><s:Text>No</s:Text></s:Reason></s:Fault>"))


def onvif_camera(
    stream_url="rtsp://localhost:8554/{}",
    *,
    age="old",
    digest=False,
    media2_fails=None,
    media_port=None,
    delay_s=0,
    open_actions=("GetSystemDateAndTime",),
):
    """`age` is "new" for the second media service, "old" for the first, or "oldest" to lack GetServices.

    `media2_fails` is the action that faults, an HTTP status, or "empty".
    Each login moves its clock by `delay_s`.
    """
    server = ThreadingHTTPServer(("127.0.0.1", 0), _Soap)
    server.stream_url, server.age, server.digest = stream_url, age, digest
    server.media2_fails, server.media_port, server.open_actions = media2_fails, media_port, open_actions
    server.delay_s, server.elapsed_s, server.logins = delay_s, 0, []
    server.url = f"onvif://127.0.0.1:{server.server_port}"
    return serving(server)


class _Discoverable(socketserver.BaseRequestHandler):
    def handle(self):
        probe, channel = self.request
        match = envelope(
            '<ProbeMatches xmlns="http://schemas.xmlsoap.org/ws/2005/04/discovery"><ProbeMatch>'
            f"<Scopes>{self.server.scopes}</Scopes><XAddrs>{self.server.urls}</XAddrs>"
            "</ProbeMatch></ProbeMatches>"
        )
        if b"discovery/Probe" in probe and text_of("Types", probe.decode()).endswith(self.server.answers_to):
            for reply in (b"<not even XML", match, match):  # Cameras repeat themselves.
                channel.sendto(reply, self.client_address)


def discoverable(
    urls="http://127.0.0.1:8899/onvif/device_service",
    answers_to="",
    scopes="onvif://www.onvif.org/name/Front%20Gate onvif://www.onvif.org/hardware/GC-1",
    address=("127.0.0.1", 0),
):
    server = socketserver.UDPServer(address, _Discoverable)
    server.urls, server.answers_to, server.scopes = urls, answers_to, scopes
    return serving(server)

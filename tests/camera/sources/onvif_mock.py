"""An ONVIF camera on loopback: its SOAP services, and its reply to a discovery probe."""

import base64
import hashlib
import re
import socketserver
from http.server import ThreadingHTTPServer
from xml.sax.saxutils import escape

from tests.camera.sources.mocks import CHALLENGES, PASSWORD, Quiet, is_logged_in, serving

ONVIF = "http://www.onvif.org"
DEVICE, MEDIA, MEDIA2 = (f"{ONVIF}/{name}/wsdl" for name in ("ver10/device", "ver10/media", "ver20/media"))
# Token, lens and width.
PROFILES = [("tiny", "a", 320), ("main", "a", 1920), ("sub", "a", 640), ("other", "b", 3840)]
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


def has_valid_token(xml):
    """Dated by the camera's own clock, which is years behind."""
    created = text_of("Created", xml)
    digest = hashlib.sha1(base64.b64decode(text_of("Nonce", xml)) + (created + PASSWORD).encode()).digest()
    return created.startswith("2001-01-01") and text_of("Password", xml) == base64.b64encode(digest).decode()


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
        xml = self.rfile.read(int(self.headers["Content-Length"])).decode()
        action = re.search(r"Body><\w+:(\w+)", xml)[1]
        services = {"/onvif/device_service": DEVICE, "/media": MEDIA, "/media2": MEDIA2}
        needs_login = action != "GetSystemDateAndTime"
        if self.path not in services:
            self.reply(404)
        elif needs_login and self.server.digest and not self.has_digest():
            self.reply(401, WWW_Authenticate=CHALLENGES["digest"])
        elif needs_login and not self.server.digest and not has_valid_token(xml):
            self.fault("NotAuthorized")
        elif action == "GetServices" and self.server.age == "oldest":
            self.fault("ActionNotSupported")
        else:
            body = f"<m:{action}Response>{self.answer(action, xml)}</m:{action}Response>"
            self.reply(200, envelope(body, services[self.path]), Content_Type="application/soap+xml")

    def has_digest(self):
        return is_logged_in(self.headers.get("Authorization", ""), "POST", "digest")

    def answer(self, action, xml):
        is_new = self.server.age == "new"
        # Another name for this machine, and a closed port: what a camera behind a router says of itself.
        media = f"<t:XAddr>http://localhost:1/{'media2' if is_new else 'media'}</t:XAddr>"
        uri = escape(self.server.stream_url.format(text_of("ProfileToken", xml)))
        service = f"<m:Namespace>{MEDIA2 if is_new else MEDIA}</m:Namespace>{media.replace('t:X', 'm:X')}"
        return {
            "GetSystemDateAndTime": CLOCK,
            "GetServices": f"<m:Service>{service}</m:Service>",
            "GetCapabilities": f"<m:Capabilities><t:Media>{media}</t:Media></m:Capabilities>",
            "GetProfiles": "".join(profile(*each, is_new=is_new) for each in PROFILES),
            "GetStreamUri": f"<m:Uri>{uri}</m:Uri>"
            if is_new
            else f"<m:MediaUri><t:Uri>{uri}</t:Uri></m:MediaUri>",
        }[action]

    def fault(self, name):
        code = (
            f"<s:Code><s:Value>s:Sender</s:Value><s:Subcode><s:Value>e:{name}</s:Value></s:Subcode></s:Code>"
        )
        self.reply(400, envelope(f"<s:Fault>{code}<s:Reason><s:Text>No</s:Text></s:Reason></s:Fault>"))


def onvif_camera(stream_url="rtsp://localhost:8554/{}", *, age="old", digest=False):
    """`age` is "new" for the second media service, "old" for the first, or "oldest" to lack GetServices."""
    server = ThreadingHTTPServer(("127.0.0.1", 0), _Soap)
    server.stream_url, server.age, server.digest = stream_url, age, digest
    server.url = f"onvif://127.0.0.1:{server.server_port}"
    return serving(server)


class _Discoverable(socketserver.BaseRequestHandler):
    def handle(self):
        probe, channel = self.request
        scopes = "onvif://www.onvif.org/name/Front%20Gate onvif://www.onvif.org/hardware/GC-1"
        match = envelope(
            '<ProbeMatches xmlns="http://schemas.xmlsoap.org/ws/2005/04/discovery"><ProbeMatch>'
            f"<Scopes>{scopes}</Scopes><XAddrs>http://127.0.0.1:8899/onvif/device_service</XAddrs>"
            "</ProbeMatch></ProbeMatches>"
        )
        if b"discovery/Probe" in probe:
            for reply in (b"<not even XML", match, match):  # Cameras repeat themselves.
                channel.sendto(reply, self.client_address)


def discoverable():
    return serving(socketserver.UDPServer(("127.0.0.1", 0), _Discoverable))

"""Discovery, on loopback and in a network namespace of the test's own."""

import errno
import subprocess
import sys
from pathlib import Path

import pytest

from camera.sources.onvif import DiscoveredCamera, DiscoveryError, discover, explain_failure
from tests.camera.sources.onvif_mock import discoverable

SERVICE = "/onvif/device_service"
TWO_NETWORKS = """
import socket, subprocess
from contextlib import ExitStack
from camera.sources.onvif import EVERY_INTERFACE, MULTICAST, DiscoveryError, discover
from tests.camera.sources.onvif_mock import discoverable
import socketserver

def ip(command):
    subprocess.run(["ip", *command.split()], check=True)

ip("link set dev lo up")
try:
    discover(0.1, EVERY_INTERFACE, MULTICAST)
except DiscoveryError as error:
    print(error)
socketserver.UDPServer.allow_reuse_address = True
with ExitStack() as stack:
    for n in (1, 2):
        ip(f"link add name net{n} type veth peer name end{n}")
        ip(f"address add 10.9.{n}.1/24 dev net{n}")
        ip(f"link set dev net{n} up")
        ip(f"link set dev end{n} up")
        url = f"http://10.9.{n}.1/onvif/device_service"
        camera = stack.enter_context(discoverable(url, address=MULTICAST))
        camera.socket.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, f"net{n}".encode())
        group = socket.inet_aton(MULTICAST[0]) + socket.inet_aton(f"10.9.{n}.1")
        camera.socket.setsockopt(socket.IPPROTO_IP, socket.IP_ADD_MEMBERSHIP, group)
    ip("route add default dev net1")
    for interface in (EVERY_INTERFACE, "10.9.2.1"):
        print(*(camera.url for camera in discover(0.8, interface, MULTICAST)))
"""


@pytest.mark.parametrize(
    ("answers_to", "stated", "url"),
    [
        ("NetworkVideoTransmitter", f"http://127.0.0.1:8899{SERVICE}", "onvif://127.0.0.1:8899"),
        (
            ":Device",
            f"http://[fe80::1]{SERVICE} http://169.254.3.4/a http://127.0.0.1{SERVICE}",
            "onvif://127.0.0.1",
        ),
        ("", "http://a:bad/ https://0.0.0.0:8443/onvif/device", "onvifs://127.0.0.1:8443/onvif/device"),
    ],
)
def test_a_camera_that_answers_either_probe_is_listed_once(answers_to, stated, url):
    with discoverable(stated, answers_to) as camera:
        assert discover(0.6, "127.0.0.1", camera.server_address) == [
            DiscoveredCamera(url, "Front Gate", "GC-1")
        ]


def test_a_printer_is_not_listed():
    with discoverable("http://127.0.0.1:5357/printer", scopes="") as printer:
        assert discover(0.3, "127.0.0.1", printer.server_address) == []


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has a broadcast address on loopback")
def test_a_probe_that_the_system_refuses_is_not_blamed_on_the_cameras():
    with pytest.raises(DiscoveryError, match=r"did not allow a search .*permission denied.* firewall"):
        discover(30, "127.0.0.1", ("127.255.255.255", 3702))


def test_a_mac_is_told_about_its_local_network_permission():
    no_route = OSError(errno.EHOSTUNREACH, "No route to host")
    assert "Privacy & Security > Local Network" in explain_failure("10.0.0.2", no_route, "darwin")
    assert "no route to host" in explain_failure("10.0.0.2", no_route, "linux")


def test_every_interface_is_asked(program):
    isolated = [program("unshare"), "--user", "--map-root-user", "--net"]
    if subprocess.run(
        [*isolated, program("ip"), "link", "add", "type", "veth"], capture_output=True
    ).returncode:
        pytest.skip("this machine allows no network namespaces")
    root = Path(__file__).parents[3]
    shown = subprocess.check_output([*isolated, sys.executable, "-c", TWO_NETWORKS], cwd=root, text=True)
    assert shown.splitlines() == [
        "this machine is not connected to a local network",
        "onvif://10.9.1.1 onvif://10.9.2.1",
        "onvif://10.9.2.1",
    ]

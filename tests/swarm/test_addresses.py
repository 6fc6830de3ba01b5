"""An outbox's address and its server's answers, which are a stranger's input.

Names are resolved by a table, and a connection to anything but a test's own server fails the test
before it is tried.
"""

import contextlib
import datetime
import socket
import ssl
import threading
import time

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import serialization

from scripts.benchmarking.made_up import key_of
from sparseloco_jax.errors import UserError
from sparseloco_jax.swarm.protocol.records import Invalid
from sparseloco_jax.swarm.store import public

PRIVATE = ["127.0.0.1", "0.0.0.0", "10.1.2.3", "172.16.0.1", "192.168.1.1", "100.64.0.1"]
PRIVATE += ["::1", "::", "fc00::1", "fec0::1", "::ffff:10.0.0.1", "64:ff9b::a00:1", "2002:a00:1::"]
NEVER = ["169.254.169.254", "::ffff:169.254.169.254", "fe80::1", "168.63.129.16", "fd00:ec2::254"]
NEVER += ["100.100.100.200", "224.0.0.1"]
GLOBAL = "8.8.8.8"
"""It is only ever an answer of the table."""
OK = b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n"


class Network:
    def __init__(self):
        self.names, self.ports, self.tried, self.requests = {}, set(), [], []


@pytest.fixture(autouse=True)
def network(monkeypatch):
    network, connect = Network(), socket.socket.connect

    def resolve(host, port, *_, **__):
        addresses = network.names.get(host, [host])
        addresses = addresses() if callable(addresses) else addresses
        return [(socket.AF_INET, socket.SOCK_STREAM, 6, "", (ip, port)) for ip in addresses]

    def only_our_own(sock, address):
        network.tried.append(address[0])
        if address[0] != "127.0.0.1" or address[1] not in network.ports:
            raise ConnectionRefusedError
        connect(sock, address)

    monkeypatch.setattr(socket, "getaddrinfo", resolve)
    monkeypatch.setattr(socket.socket, "connect", only_our_own)
    monkeypatch.setattr(socket.socket, "connect_ex", only_our_own)
    return network


@pytest.fixture
def serve(network):
    """Starts a server that answers one request with these pieces, and gives its port."""

    def start(pieces, pause=0.0, tls=None):
        listener = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        network.ports.add(port := listener.getsockname()[1])

        def answer():
            with contextlib.suppress(OSError), listener.accept()[0] as plain:
                sock = tls.wrap_socket(plain, server_side=True) if tls else plain
                network.requests.append(sock.recv(4096).decode())
                for piece in pieces:
                    sock.sendall(piece)
                    time.sleep(pause)
                sock.close()

        threading.Thread(target=answer, daemon=True).start()
        return port

    with contextlib.ExitStack() as stack:
        yield start


def read(address, private=True, seconds=20):
    return public.read(address, "offer", 100, seconds, private)


@pytest.mark.parametrize("ip", PRIVATE + NEVER)
def test_a_private_address_is_refused_before_any_connection(network, ip):
    network.names["box.example"] = [GLOBAL, ip]
    for private in [False, True][: 1 + (ip in NEVER)]:
        with pytest.raises(UserError, match="public host"):
            public.checked(f"https://[{ip}]/a" if ":" in ip else f"https://{ip}/a", private)
        with pytest.raises(Invalid, match="private address"):
            read("https://box.example/a", private)
    assert network.tried == []


@pytest.mark.parametrize(
    "address",
    [
        *("/tmp/box", "box", "file:///tmp", "s3://bucket/a", "http://box.example", "https://"),
        *("https://me:secret@box.example", "https://box.example/a?b", "https://box.example/a#b"),
        *("https://box.example/a\r\nHost: b", "https://box.example:99999", "https://bö.example"),
        "https://box.example/" + "a" * 512,
    ],
)
def test_an_address_is_plain_https_unless_the_founder_allows_more(network, address):
    with pytest.raises(UserError, match="https://HOST/PATH"):
        public.checked(address, private=False)
    with pytest.raises(Invalid, match="not allowed"):
        read(address, private=False)
    assert network.tried == []


def test_the_address_that_was_checked_is_the_one_that_is_tried(network):
    answers = iter([[GLOBAL], ["127.0.0.1"]])
    network.names["box.example"] = lambda: next(answers)
    with pytest.raises(Invalid, match="ConnectionRefused"):
        read("https://box.example", private=False)
    assert network.tried == [GLOBAL]


def test_a_request_has_no_credentials_and_passes_no_proxy(network, serve, monkeypatch):
    for name in "AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "http_proxy", "HTTP_PROXY":
        monkeypatch.setenv(name, "http://127.0.0.1:1")
    assert read(f"http://127.0.0.1:{serve([OK % 2, b'hi'])}/a/") == b"hi"
    first, *fields = network.requests[0].strip().splitlines()
    assert first == "GET /a/offer HTTP/1.1"
    assert {field.split(":")[0] for field in fields} == {"Host", "Accept-Encoding", "Cache-Control"}


@pytest.mark.parametrize(
    ("pieces", "expected"),
    [
        ([b"HTTP/1.1 403 Forbidden\r\n\r\n"], None),
        ([b"HTTP/1.1 404 Not Found\r\n\r\n"], None),
        ([OK % 101, bytes(101)], b""),
        ([OK % 3, bytes(10**5)], bytes(3)),
        ([b"HTTP/1.1 200 OK\r\n\r\n", bytes(10**5)], b""),
        ([b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n-1\r\n", bytes(10**5)], b""),
    ],
)
def test_no_more_is_read_than_the_limit(serve, pieces, expected):
    assert read(f"http://127.0.0.1:{serve(pieces)}") == expected


def test_a_redirect_is_not_followed(network, serve):
    moved = b"HTTP/1.1 302 Found\r\nLocation: http://127.0.0.1:%d/\r\n\r\n" % serve([OK % 0])
    with pytest.raises(Invalid, match="status 302"):
        read(f"http://127.0.0.1:{serve([moved])}")
    assert len(network.tried) == 1


@pytest.mark.parametrize("start", [b"HTTP/1.1 200", OK % 100, b"junk\r\n"])
def test_an_answer_that_drips_is_cut_off(serve, start):
    pieces = iter([start, *[b"x"] * 100, b" OK\r\nContent-Length: 0\r\n\r\n"])
    with pytest.raises(Invalid):
        read(f"http://127.0.0.1:{serve(pieces, pause=0.05)}", seconds=0.2)
    assert list(pieces)


def test_a_certificate_must_be_of_the_name_that_was_given(network, serve, tmp_path, monkeypatch):
    pem, name = key_of("server").pem(), x509.Name.from_rfc4514_string("CN=box.example")
    key, now = serialization.load_pem_private_key(pem, None), datetime.datetime.now(datetime.UTC)
    days = now - datetime.timedelta(1), now + datetime.timedelta(1)
    certificate = x509.CertificateBuilder(name, name, key.public_key(), 1, *days).add_extension(
        x509.SubjectAlternativeName([x509.DNSName("box.example")]), critical=False
    )
    path, server = tmp_path / "both.pem", ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    path.write_bytes(pem + certificate.sign(key, None).public_bytes(serialization.Encoding.PEM))
    server.load_cert_chain(path)
    network.names = dict.fromkeys(["box.example", "other.example"], ("127.0.0.1",))

    def fetch(host):
        return read(f"https://{host}:{serve([OK % 2, b'hi'], tls=server)}")

    with pytest.raises(Invalid, match="SSLCertVerification"):
        fetch("box.example")
    monkeypatch.setenv("SSL_CERT_FILE", str(path))
    monkeypatch.setattr(public, "_tls", public._tls.__wrapped__)
    assert fetch("box.example") == b"hi"
    with pytest.raises(Invalid, match="SSLCertVerification"):
        fetch("other.example")

"""Reading an outbox. Its address is a stranger's input, and so is all that its server says.

obstore cannot be told which of a name's addresses to use, and follows redirects.
"""

import contextlib
import functools
import http.client
import ipaddress
import re
import socket
import ssl
import threading
import urllib.parse

from sparseloco_jax.errors import UserError
from sparseloco_jax.swarm.protocol.records import Invalid
from sparseloco_jax.swarm.store.bucket import Bucket

_WEB = re.compile(
    r"https?://([A-Za-z0-9.-]+|\[[0-9A-Fa-f:.]+\])(:[0-9]{1,5})?(/[\w.~%+=@-]+)*", re.ASCII
)
_UNICAST_6, _NAT64 = ipaddress.ip_network("2000::/3"), ipaddress.ip_network("64:ff9b::/96")
_METADATA = "168.63.129.16", "100.100.100.200", "192.0.0.192", "fd00:ec2::254"
"""The clouds' own services that are not link-local."""
_tls = functools.cache(ssl.create_default_context)


def _may_connect(address: str, private: bool) -> bool:
    ip = ipaddress.ip_address(address)
    if ip.version == 6 and (ip.ipv4_mapped or ip in _NAT64):
        ip = ipaddress.IPv4Address(int(ip) % 2**32)
    if ip.is_link_local or ip.is_multicast or str(ip) in _METADATA:
        return False
    plain = ip.version == 4 or (ip in _UNICAST_6 and not (ip.sixtofour or ip.teredo))
    return private or (ip.is_global and plain)


def checked(outbox: str, private: bool) -> str:
    """The address as the log holds it. What a name resolves to is checked at each request."""
    outbox = outbox.rstrip("/")
    allowed = private and bool(re.fullmatch("/[ -~]+", outbox))
    with contextlib.suppress(ValueError):
        if _WEB.fullmatch(outbox) and (url := urllib.parse.urlsplit(outbox)).port != 0:
            allowed = private or url.scheme == "https"
            allowed = allowed and _may_connect(url.hostname or "", private)  # If it is a number.
    if not allowed or len(outbox) > 512:
        raise UserError(
            f"An outbox is read at https://HOST/PATH, on a public host, not at {outbox!r:.200}. "
            "Only a swarm with --private-outboxes takes http://, a private address or a "
            "directory's whole path, and none takes a link-local address."
        )
    return outbox


def _connect(host: str, port: int, seconds: float, private: bool) -> socket.socket:
    """To the very addresses that were checked, so that a name cannot change in between."""
    found = [str(x[4][0]) for x in socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)]
    if not all(_may_connect(address, private) for address in found):
        raise Invalid("its name leads to a private address")
    for address in found[:-1][:2]:
        with contextlib.suppress(OSError):
            return socket.create_connection((address, port), seconds / 4)
    return socket.create_connection((found[-1], port), seconds)


def _get(address: str, limit: int, seconds: float, private: bool) -> bytes | None:
    url = urllib.parse.urlsplit(address)
    host, secure = url.hostname or "", url.scheme == "https"
    connection = http.client.HTTPConnection(host, url.port or (443 if secure else 80))
    with contextlib.ExitStack() as stack:
        plain = stack.enter_context(_connect(host, connection.port, seconds, private))
        handle = stack.enter_context(plain.dup())

        def cut_off() -> None:
            with contextlib.suppress(OSError):
                handle.shutdown(socket.SHUT_RDWR)

        # A socket's own limit starts anew with each byte.
        plain.settimeout(None)
        timer = threading.Timer(seconds, cut_off)
        timer.daemon = True
        timer.start()
        stack.callback(timer.cancel)
        connection.sock = _tls().wrap_socket(plain, server_hostname=host) if secure else plain
        stack.callback(connection.close)
        connection.request("GET", url.path, None, {"Host": url.netloc, "Cache-Control": "no-cache"})
        response = stack.enter_context(connection.getresponse())
        if response.status in (403, 404):  # With no right to list, S3 says 403 of what is absent.
            return None
        if response.status != 200:
            raise Invalid(f"it answers with status {response.status}")
        return response.read() if response.length is not None and response.length <= limit else b""


def read(outbox: str, name: str, limit: int, seconds: float, private: bool) -> bytes | None:
    """One attempt, with no credentials, proxy or redirect. As `Backend.get`, or else `Invalid`."""
    try:
        if (outbox := checked(outbox, private)).startswith("/"):
            return Bucket(outbox).get(name, limit)
        return _get(f"{outbox}/{name}", limit, seconds, private)
    except UserError:
        raise Invalid("its address is not allowed, or is no directory") from None
    except (OSError, ValueError, http.client.HTTPException) as error:
        raise Invalid(f"it gives no whole answer in time ({type(error).__name__})") from None

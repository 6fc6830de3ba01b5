"""Serves the page. One thread reads the store, so that any number of viewers cost the same."""

import contextlib
import http.server
import ipaddress
import json
import socketserver
import threading
import time
import urllib.parse
from collections.abc import Iterator
from typing import Any

from sparseloco_jax.errors import UserError
from sparseloco_jax.swarm.store.store import Store
from sparseloco_jax.swarm.views import page
from sparseloco_jax.swarm.views.overview import Overview

_FILLING = 2
"""Seconds spent on the history between two looks at the open round."""


def _is_local_name(host: str) -> bool:
    """Any other name may be a foreign site's, pointed here so that its scripts can read us."""
    try:
        name = urllib.parse.urlsplit(f"//{host}").hostname
        return name == "localhost" or bool(ipaddress.ip_address(name or ""))
    except ValueError:
        return False


class _Handler(http.server.BaseHTTPRequestHandler):
    server: "Watcher"
    timeout = 30

    def do_GET(self) -> None:
        path, data = self.path.partition("?")[0], self.server.data
        if not _is_local_name(self.headers.get("Host", "")):
            return self.send_error(403, "Open this page by localhost or by an IP address")
        if path not in ("/", "/data.json"):
            return self.send_error(404)
        self.server.asked.set()
        data = data | {"age": time.time() - data["read_at"]}
        body = (page.render(data, live=True) if path == "/" else json.dumps(data)).encode()
        self.send_response(200)
        self.send_header("Content-Type", "text/html" if path == "/" else "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.send_header("Cache-Control", "no-store")
        self.send_header("X-Content-Type-Options", "nosniff")
        self.end_headers()
        with contextlib.suppress(ConnectionError):
            self.wfile.write(body)
        return None

    def log_message(self, format: str, *args: Any) -> None:
        pass


class Watcher(socketserver.ThreadingTCPServer):
    allow_reuse_address = daemon_threads = True

    def __init__(self, store: Store, url: str, host: str, port: int, every: float) -> None:
        self._overview, self._every = Overview(store, url), every
        self.data = self._overview.data() | {"every": every}
        self.asked = threading.Event()
        try:
            super().__init__((host, port), _Handler)
        except OSError as error:
            raise UserError(
                f"Cannot listen on {host}:{port}: {error.strerror}. Try another --port or --host."
            ) from None
        self.url = f"http://{host}:{self.server_address[1]}/"

    def update(self) -> None:
        """A store that fails leaves the last figures up, under its message."""
        try:
            self._overview.refresh()
            until = time.monotonic() + _FILLING
            while not self._overview.whole and time.monotonic() < until:
                self._overview.read_more()
            self.data = self._overview.data() | {"every": self._every}
        except (UserError, OSError) as error:
            self.data = self.data | {"error": str(error)}

    def follow(self, stop: threading.Event) -> None:
        """Requests to a bucket cost money, so the store is read only while a page is open."""
        while not stop.is_set():
            filling = not self._overview.whole and "error" not in self.data
            if filling or self.asked.wait(0.2):
                self.asked.clear()
                self.update()
                stop.wait(0 if filling else 0.8 * self._every)  # Short of it, to miss no asking.

    @contextlib.contextmanager
    def serving(self) -> Iterator[None]:
        threading.Thread(target=self.serve_forever, args=(0.1,), daemon=True).start()
        try:
            yield
        finally:
            self.shutdown()
            self.server_close()

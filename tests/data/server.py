"""A folder served on loopback, as an S3 bucket and as a data set on the Hugging Face hub."""

import hashlib
import http.server
import json
import re
import threading
import urllib.parse

COMMIT = "c0" * 20


class Server(http.server.ThreadingHTTPServer):
    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), Handler)
        self.folder, self.url = folder, f"http://127.0.0.1:{self.server_port}"
        self.sent = []
        """The name and length of each piece of content."""
        self.resolved = 0
        """How often the hub was asked for a file. That counts against its quota."""
        self.faults = []
        """For the next requests for content: a status, "drop" or "flip"."""
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def files(self, prefix=""):
        paths = (p for p in sorted(self.folder.rglob("*")) if p.is_file())
        named = {str(p.relative_to(self.folder)): p for p in paths}
        return {name: p.read_bytes() for name, p in named.items() if name.startswith(prefix)}


def hub_entry(name, content):
    oid = hashlib.sha1(b"blob %d\0" % len(content) + content).hexdigest()
    entry = {"type": "file", "path": name, "size": len(content), "oid": oid}
    large = {"oid": hashlib.sha256(content).hexdigest(), "size": len(content), "pointerSize": 130}
    return entry | ({"lfs": large} if name.endswith((".bin", ".gz")) else {})


class Handler(http.server.BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def reply(self, status, body=b"", **headers):
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in ({"Content-Length": len(body)} | headers).items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def do_POST(self):
        form = self.rfile.read(int(self.headers["Content-Length"])).decode()
        (path,) = urllib.parse.parse_qs(form)["paths"]
        found = [hub_entry(*item) for item in self.server.files(path).items() if item[0] == path]
        folder = {"type": "directory", "path": path, "oid": COMMIT}
        self.reply(200, found or [folder] * (self.server.folder / path).is_dir())

    def do_GET(self):
        url = urllib.parse.urlsplit(self.path)
        path, query = urllib.parse.unquote(url.path), urllib.parse.parse_qs(url.query)
        if path.rstrip("/") == "/bucket":
            listed = "".join(
                f'<Contents><Key>{name}</Key><Size>{len(content)}</Size><ETag>"'
                f'{hashlib.md5(content).hexdigest()}"</ETag>'
                "<LastModified>2020-01-01T00:00:00Z</LastModified></Contents>"
                for name, content in self.server.files(query.get("prefix", [""])[0]).items()
            )
            self.reply(200, f"<ListBucketResult>{listed}</ListBucketResult>".encode())
        elif re.fullmatch("/api/datasets/team/set(/revision/main)?", path):
            self.reply(200, {"id": "team/set", "sha": COMMIT})
        elif match := re.fullmatch(f"/api/datasets/team/set/tree/{COMMIT}/?(.*)", path):
            self.reply(200, [hub_entry(*x) for x in self.server.files(match[1]).items()])
        elif match := re.fullmatch(f"/datasets/team/set/resolve/{COMMIT}/(.*)", path):
            self.server.resolved += 1
            self.reply(302, Location=f"{self.server.url}/bucket/{urllib.parse.quote(match[1])}")
        elif path.startswith("/bucket/") and (self.server.folder / path[8:]).is_file():
            self.content(path[8:])
        else:
            self.reply(404)

    do_HEAD = do_GET

    def content(self, name):
        content = (self.server.folder / name).read_bytes()
        headers = {
            "ETag": f'"{hashlib.md5(content).hexdigest()}"',
            "Last_Modified": "Wed, 01 Jan 2020 00:00:00 GMT",
        }
        if self.command == "HEAD":
            return self.reply(200, content, **headers)
        first, last = map(int, self.headers["Range"].removeprefix("bytes=").split("-"))
        body, fault = content[first : last + 1], self.server.faults and self.server.faults.pop(0)
        if fault == "drop":
            return None
        if isinstance(fault, int):
            return self.reply(fault)
        self.server.sent.append((name, len(body)))
        body = bytes([body[0] ^ 1]) + body[1:] if fault == "flip" else body
        self.reply(206, body, Content_Range=f"bytes {first}-{last}/{len(content)}", **headers)

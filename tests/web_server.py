"""A web server on loopback that counts, misbehaves on request, and can stand in for the Hub."""

import contextlib
import hashlib
import json
import os
import re
import socket
import threading
import time
from email.utils import formatdate
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import quote, unquote, urlsplit


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def handle(self):
        self.server.connections += 1
        self.server.live.add(self)
        with contextlib.suppress(OSError):
            super().handle()
        self.server.live.discard(self)

    def answer(self, status, body=b"", headers=None):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.server.sent += len(body)
            self.wfile.write(body)

    def do_GET(self):
        server = self.server
        server.log.append(
            SimpleNamespace(method=self.command, path=self.path, headers=self.headers)
        )
        time.sleep(server.delay)
        fault = server.faults.pop(0) if server.faults else server.always
        if fault == "drop":
            self.close_connection = True
        elif fault == "stall":
            self.connection.recv(1)  # until the client gives up
            self.close_connection = True
        elif isinstance(fault, int):
            self.answer(fault, self.path.encode())
        elif isinstance(fault, tuple):
            self.answer(fault[0], b"", fault[1])
        elif not (server.route and server.route(self)):
            self.serve(server.root / unquote(urlsplit(self.path).path).lstrip("/"), fault)

    do_HEAD = do_GET  # noqa: N815

    def do_CONNECT(self):
        self.server.log.append(SimpleNamespace(method="CONNECT", headers=self.headers))
        with socket.create_connection(("127.0.0.1", int(self.path.rpartition(":")[2]))) as other:
            self.send_response(200)
            self.end_headers()
            back = threading.Thread(target=_pump, args=(other, self.connection))
            back.start()
            _pump(self.connection, other)
            back.join()
        self.close_connection = True

    def serve(self, path, fault=None, headers=None):
        server = self.server
        if path.is_dir() and server.listing:
            if not urlsplit(self.path).path.endswith("/"):
                return self.answer(301, b"", {"Location": urlsplit(self.path).path + "/"})
            links = "".join(f'<a href="{quote(p.name)}">x</a>' for p in path.iterdir())
            return self.answer(200, links.encode(), {"Content-Type": "text/html"})
        if not path.is_file():
            return self.answer(server.missing)
        with open(path, "rb") as file:
            status = os.fstat(file.fileno())
            size, headers = status.st_size, dict(headers or {})
            asked = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))
            partial = asked and server.ranges and fault != "whole"
            start, end = (int(asked[1]), int(asked[2] or size) + 1) if partial else (0, size)
            if partial and start >= size:
                return self.answer(416, b"", {"Content-Range": f"bytes */{size}"})
            if fault == "shifted":
                start += 1
            end = min(end, size, start + 1000 if fault == "capped" else size)
            if path.name in server.encoded:
                headers["Content-Encoding"] = server.encoded[path.name]
            if partial:
                headers["Content-Range"] = f"bytes {start}-{end - 1}/{size}"
            if server.validator == "etag" or (server.validator == "head" and not partial):
                headers["ETag"] = f'"{status.st_ino}-{status.st_mtime_ns}"'
            if server.validator == "date":
                headers["Last-Modified"] = formatdate(status.st_mtime, usegmt=True)
            if server.chunked:
                headers["Transfer-Encoding"] = "chunked"
            else:
                headers["Content-Length"] = end - start
            self.send_response(server.partial if partial else 200)
            for name, value in headers.items():
                self.send_header(name, str(value))
            self.end_headers()
            if self.command == "HEAD":
                return None
            count = (end - start) // 2 if fault in ("short", "hang") else end - start
            server.sent += count
            self.wfile.write(b"%x\r\n" % (end - start) * server.chunked)
            if count:
                self.connection.sendfile(file, start, count)
            if fault == "hang":
                self.connection.recv(1)
            if count < end - start:
                self.close_connection = True
            elif server.chunked:
                self.wfile.write(b"\r\n0\r\n\r\n")
        return None


def _pump(source, target):
    with contextlib.suppress(OSError):
        while data := source.recv(1 << 16):
            target.sendall(data)
        target.shutdown(socket.SHUT_WR)


class Server(ThreadingHTTPServer):
    """Serves a folder. `faults` are spent one a request, and `always` applies after them."""

    request_queue_size = 128
    ranges, validator, listing, chunked, missing = True, "etag", False, False, 404
    delay, always, route, partial = 0, None, None, 206

    def __init__(self, root, tls=None):
        super().__init__(("127.0.0.1", 0), Handler)
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_side=True)
        self.root, self.faults, self.live, self.encoded = Path(root), [], set(), {}
        self.url = f"http{'s' * bool(tls)}://127.0.0.1:{self.server_port}"
        self.reset()
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def reset(self):
        self.log, self.sent, self.connections = [], 0, 0

    def idle(self):
        """Whether the client has hung up, or does so soon."""
        deadline = time.monotonic() + 5
        while self.live and time.monotonic() < deadline:
            time.sleep(0.005)
        return not self.live

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class Hub:
    """A route for org/repo. Each revision is a folder; files are served by another host."""

    def __init__(self, storage):
        self.storage, self.refs, self.token, self.api, self.signature = storage, {}, None, True, 0
        self.private, self.most_siblings, self.page, self.lost_page = False, None, 1000, None
        storage.route = self.check

    def commit(self, ref="main"):
        """A new commit's folder, to fill."""
        sha = hashlib.sha1(str(len(list(self.storage.root.iterdir()))).encode()).hexdigest()
        self.refs[ref] = self.refs[sha] = sha
        (self.storage.root / sha).mkdir()
        return self.storage.root / sha

    def check(self, request):
        if not request.path.endswith(f"?Signature=SIGNED-SECRET-{self.signature}"):
            request.answer(403, request.path.encode())
            return True
        return False

    def __call__(self, request):
        request.answer(*self.reply(request))
        return True

    def tree_page(self, request, folder, files):
        address, _, cursor = request.path.partition("&cursor=")
        start, end = int(cursor or 0), int(cursor or 0) + self.page
        if start == self.lost_page:
            return 404, b""
        entries = [
            {
                "type": "file",
                "path": name,
                "size": (folder / name).stat().st_size,
                "oid": hashlib.sha1((folder / name).read_bytes()).hexdigest(),
            }
            for name in files[start:end]
        ]
        link = {"Link": f'<{request.server.url}{address}&cursor={end}>; rel="next"'}
        return 200, json.dumps(entries).encode(), link if end < len(files) else {}

    def reply(self, request):
        path = urlsplit(request.path).path
        api = re.fullmatch(r"/api/models/org/repo/(?:revision|tree)/([^/]+)", path)
        found = api or re.fullmatch(r"/org/repo/resolve/([^/]+)/(.+)", path)
        if path.startswith("/api/") and not self.api:
            return 404, b""
        if not found or (self.private and "Authorization" not in request.headers):
            return 401, b"", {"X-Error-Code": "RepoNotFound"}
        sha = self.refs.get(unquote(found[1]))
        if not sha:
            return 404, b"", {"X-Error-Code": "RevisionNotFound"}
        folder = self.storage.root / sha
        if api:
            files = [p.relative_to(folder).as_posix() for p in folder.rglob("*") if p.is_file()]
            if "/tree/" in path:
                return self.tree_page(request, folder, sorted(files))
            siblings = [{"rfilename": name} for name in sorted(files)[: self.most_siblings]]
            return 200, json.dumps({"id": "org/repo", "sha": sha, "siblings": siblings}).encode()
        if self.token and request.headers.get("Authorization") != f"Bearer {self.token}":
            return 401, b"", {"X-Error-Code": "GatedRepo"}
        file = folder / unquote(found[2])
        if not file.is_file():
            return 404, b"", {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": sha}
        link = f"{self.storage.url}/{sha}/{found[2]}?Signature=SIGNED-SECRET-{self.signature}"
        return (
            302,
            b"",
            {
                "Location": link,
                "X-Repo-Commit": sha,
                "X-Linked-Etag": hashlib.sha256(file.read_bytes()).hexdigest(),
                "X-Linked-Size": file.stat().st_size,
            },
        )

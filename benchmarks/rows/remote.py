"""Loading over HTTP, from a server on loopback that delays every request."""

import atexit
import os
import re
import shutil
import subprocess
import sys
import time
import urllib.request
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

from benchmarks.harness import OURS, Row
from benchmarks.workloads import big_zip

DELAY = 0.02


class _Handler(SimpleHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def do_GET(self):
        time.sleep(DELAY)
        with open(self.translate_path(self.path), "rb") as file:
            size = os.fstat(file.fileno()).st_size
            asked = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
            start, end = (int(asked[1]), min(size, int(asked[2]) + 1)) if asked else (0, size)
            self.send_response(206 if asked else 200)
            if asked:
                self.send_header("Content-Range", f"bytes {start}-{end - 1}/{size}")
            self.send_header("Content-Length", str(end - start))
            self.send_header("ETag", '"1"')
            self.end_headers()
            self.connection.sendfile(file, start, end - start)


def _serve(source):
    """The file's URL. The server is another process, so it does not share the client's GIL."""
    command = [sys.executable, "-m", __spec__.name, source.parent]
    server = subprocess.Popen(command, stdout=subprocess.PIPE, text=True)
    atexit.register(server.kill)
    os.environ["no_proxy"] = "127.0.0.1"
    return f"http://127.0.0.1:{int(server.stdout.readline())}/{source.name}"


def _download(url, path):
    with urllib.request.urlopen(url) as reply, open(path, "wb") as file:
        shutil.copyfileobj(reply, file, 1 << 20)
    return path


def our_load(source, out):
    import torch  # noqa: F401

    import loadstone

    url = _serve(source)
    return lambda: loadstone.load(url, "torch")


def download_and_torch(source, out):
    import torch

    url = _serve(source)
    return lambda: torch.load(_download(url, out / source.name))


def download_and_ours(source, out):
    import torch  # noqa: F401

    import loadstone

    url = _serve(source)
    return lambda: loadstone.load(_download(url, out / source.name), "torch")


_PEERS = {
    "download and torch.load": download_and_torch,
    "download and loadstone.load": download_and_ours,
}
ROWS = [
    Row(
        "http",
        "Load big zip over HTTP, 20 ms a request",
        big_zip,
        {OURS: our_load, **_PEERS},
        list(_PEERS),
        1,
    )
]

if __name__ == "__main__":
    os.chdir(sys.argv[1])
    ThreadingHTTPServer.request_queue_size = 64
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as running:
        print(running.server_port, flush=True)
        running.serve_forever()

"""moto's S3 server on loopback, behind a layer that injects faults."""

import io
import logging
import os
import threading
from types import SimpleNamespace

import pytest

CODES = {403: "AccessDenied", 500: "InternalError", 503: "SlowDown"}


class FaultyS3:
    """`fault(request)` gives a status to answer with, "lost" to act but answer 500, or nothing."""

    def __init__(self):
        from moto.server import create_backend_app
        from werkzeug.serving import make_server

        logging.getLogger("werkzeug").setLevel(logging.ERROR)
        self._app, self._one_at_a_time = create_backend_app("s3"), threading.Lock()
        self.fault, self.log = None, []
        self.server = make_server("127.0.0.1", 0, self, threaded=True)
        self.url = f"http://127.0.0.1:{self.server.server_port}"
        threading.Thread(target=self.server.serve_forever, args=(0.01,), daemon=True).start()

    def __call__(self, environ, start_response):
        body = environ["wsgi.input"].read(int(environ.get("CONTENT_LENGTH") or 0))
        environ["wsgi.input"] = io.BytesIO(body)
        method, query = environ["REQUEST_METHOD"], environ["QUERY_STRING"]
        request = SimpleNamespace(method=method, path=environ["PATH_INFO"], query=query)
        request.completes = method == "POST" and "uploadId" in query
        request.copies, request.size = "HTTP_X_AMZ_COPY_SOURCE" in environ, len(body)
        self.log.append(request)
        fault = self.fault and self.fault(request)
        with self._one_at_a_time:  # moto's state is not safe between threads
            if not fault:
                return list(self._app(environ, start_response))
            if fault == "lost":
                list(self._app(environ, lambda *_: None))
        status = 500 if fault == "lost" else fault
        start_response(f"{status} Fault", [("Content-Type", "application/xml")])
        return [f"<Error><Code>{CODES[status]}</Code><Message>Injected</Message></Error>".encode()]

    def keys(self):
        return [
            entry["Key"]
            for entry in self.client.list_objects_v2(Bucket="models").get("Contents", ())
        ]

    def uploads(self):
        return self.client.list_multipart_uploads(Bucket="models").get("Uploads", [])


@pytest.fixture(scope="module")
def moto():
    running = FaultyS3()
    yield running
    running.server.shutdown()


@pytest.fixture
def s3(server, moto, monkeypatch):
    """An empty bucket, s3://models, and an environment that leads nowhere else."""
    import boto3
    import fsspec
    from moto.s3.models import s3_backends

    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    for name, value in {
        "ENDPOINT_URL": moto.url,
        "ACCESS_KEY_ID": "dummy",
        "SECRET_ACCESS_KEY": "dummy",
        "DEFAULT_REGION": "us-east-1",
        "EC2_METADATA_DISABLED": "true",
        "CONFIG_FILE": os.devnull,
        "SHARED_CREDENTIALS_FILE": os.devnull,
    }.items():
        monkeypatch.setenv(f"AWS_{name}", value)
    monkeypatch.setitem(fsspec.config.conf, "s3", {})
    monkeypatch.setattr("loadstone._storage.remote.commits.PAUSES", (0.01,))
    s3_backends.reset()
    moto.fault = None
    if not hasattr(moto, "client"):
        moto.client = boto3.client("s3", endpoint_url=moto.url)
    moto.client.create_bucket(Bucket="models")
    moto.log.clear()
    return moto

"""Serve S3 with moto on 127.0.0.1, count what is asked of it, and make it fail.

Every test can ask for the fixture `s3`. Ranks and commands inherit its environment.
"""

import logging
import re
import threading
import uuid
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import unquote

import pytest

from nemo_mm.data.remote import client

ACCESS_KEY, SECRET_KEY = "test-access-key", "test-secret-key"
_ERRORS = {
    "error": ("500 Internal Server Error", "InternalError"),
    "slow_down": ("503 Service Unavailable", "SlowDown"),
    "denied": ("403 Forbidden", "AccessDenied"),
}


@dataclass
class Request:
    method: str
    """GET, HEAD or LIST."""
    key: str
    size: int = 0
    """The bytes of the answer's body."""


@dataclass
class Fault:
    kind: str
    key: str
    method: str | None
    after: int
    times: float
    hits: int = 0

    def strikes(self, request):
        if self.method not in (None, request.method) or not re.search(self.key, request.key):
            return False
        self.after -= 1
        strikes = self.after < 0 and self.hits < self.times
        self.hits += strikes
        return strikes


class Bucket:
    def __init__(self):
        from moto.s3.models import s3_backends

        self.name = f"bucket-{uuid.uuid4().hex[:8]}"
        self.address = f"s3://{self.name}"
        self.requests, self.faults = [], []
        self._backend = s3_backends["123456789012"]["aws"]
        self._backend.create_bucket(self.name, "us-east-1")

    def put(self, key, content):
        """Store bytes or text without a request, and return the address."""
        content = content.encode() if isinstance(content, str) else content
        self._backend.put_object(self.name, key, content)
        return f"{self.address}/{key}"

    def upload(self, path, key=None):
        """Store a local file or folder, under its own name by default, and return the address."""
        path = Path(path)
        key = key or path.name
        if path.is_file():
            return self.put(key, path.read_bytes())
        for file in filter(Path.is_file, path.rglob("*")):
            self.put(f"{key}/{file.relative_to(path)}", file.read_bytes())
        return f"{self.address}/{key}"

    def delete(self, key):
        self._backend.delete_object(self.name, key)

    def fail(self, kind="error", key="", method=None, after=0, times=float("inf")):
        """Let the requests whose key matches fail `times` times, once `after` have passed.

        The kinds are `error`, `slow_down`, `denied`, and `cut`, which sends half of the body.
        """
        self.faults.append(fault := Fault(kind, key, method, after, times))
        return fault

    def mend(self):
        self.faults.clear()

    def count(self, method=None):
        return sum(method in (None, request.method) for request in self.requests)

    def fetched(self):
        """Return the keys of which bytes were asked for, in order."""
        return [request.key for request in self.requests if request.method == "GET"]

    def bytes_fetched(self):
        return sum(request.size for request in self.requests if request.method == "GET")


class Server:
    def __init__(self):
        from moto.server import create_backend_app
        from werkzeug.serving import make_server

        logging.getLogger("werkzeug").setLevel(logging.ERROR)
        self.buckets, self._moto, self._lock = {}, create_backend_app("s3"), threading.Lock()
        self._server = make_server("127.0.0.1", 0, self._answer, threaded=True)
        self.url = f"http://127.0.0.1:{self._server.port}"
        threading.Thread(target=self._server.serve_forever, args=(0.05,), daemon=True).start()

    def stop(self):
        self._server.shutdown()
        self._server.server_close()

    def new_bucket(self):
        bucket = Bucket()
        self.buckets[bucket.name] = bucket
        return bucket

    def environment(self, empty_file):
        """Return the variables with which no client can reach an account or a metadata address."""
        return {
            "AWS_ENDPOINT_URL": self.url,
            "AWS_ENDPOINT_URL_S3": self.url,
            "AWS_ACCESS_KEY_ID": ACCESS_KEY,
            "AWS_SECRET_ACCESS_KEY": SECRET_KEY,
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": str(empty_file),
            "AWS_SHARED_CREDENTIALS_FILE": str(empty_file),
            "NO_PROXY": "127.0.0.1",
            "no_proxy": "127.0.0.1",
            client.RETRY_VARIABLE: "1",
        }

    def _answer(self, environ, start_response):
        name, _, key = environ["PATH_INFO"].lstrip("/").partition("/")
        if (bucket := self.buckets.get(name)) is None:
            return self._moto(environ, start_response)
        is_listing = not key and environ["REQUEST_METHOD"] == "GET"
        request = Request("LIST" if is_listing else environ["REQUEST_METHOD"], unquote(key))
        with self._lock:
            bucket.requests.append(request)
            kind = next((fault.kind for fault in bucket.faults if fault.strikes(request)), None)
        if kind in _ERRORS:
            status, code = _ERRORS[kind]
            start_response(status, [("Content-Type", "application/xml")])
            return [f"<Error><Code>{code}</Code><Message>{code}</Message></Error>".encode()]
        body = b"".join(self._moto(environ, start_response))
        body = body[: len(body) // 2] if kind == "cut" else body
        request.size = len(body)
        return [body]


@pytest.fixture(scope="session")
def s3_server():
    server = Server()
    yield server
    server.stop()


@pytest.fixture
def s3(s3_server, monkeypatch, tmp_path_factory):
    """An empty bucket."""
    (empty := tmp_path_factory.getbasetemp() / "empty_aws_settings").touch()
    for name in ("AWS_PROFILE", "AWS_DEFAULT_PROFILE", "AWS_SESSION_TOKEN"):
        monkeypatch.delenv(name, raising=False)
    for name, value in s3_server.environment(empty).items():
        monkeypatch.setenv(name, value)
    # A file system keeps the endpoint with which it was made.
    client._file_system.cache_clear()
    return s3_server.new_bucket()

"""A real S3 server (moto's) on 127.0.0.1, which records requests and can delay, refuse or cut them."""

import logging
import os
import threading
import time
from contextlib import contextmanager
from typing import NamedTuple


class Request(NamedTuple):
    method: str
    path: str
    query: str
    range: str | None


def environment(port):
    """The variables that point every AWS client at this port, and at nothing else."""
    return {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_ACCESS_KEY_ID": "test-key",
        "AWS_SECRET_ACCESS_KEY": "test-secret",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "NO_PROXY": "127.0.0.1",
        "no_proxy": "127.0.0.1",
    }


class Server:
    """`fault(request)` returns None, "drop" to cut the body short, or the `(status, code)` of an S3 error."""

    def __init__(self):
        from moto.moto_server.werkzeug_app import create_backend_app
        from moto.s3.models import s3_backends
        from werkzeug.serving import make_server

        logging.getLogger("werkzeug").setLevel(logging.CRITICAL)
        self.requests, self.fault, self.latency = [], None, 0
        self.in_flight = self.most_in_flight = 0
        self._lock = threading.Lock()
        self._moto = create_backend_app("s3")
        self._backend = s3_backends["123456789012"]["aws"]
        self._server = make_server("127.0.0.1", 0, self._serve, threaded=True)
        self.env = environment(self._server.server_port)
        threading.Thread(target=self._server.serve_forever, daemon=True).start()

    def close(self):
        self._server.shutdown()
        self._server.server_close()

    def new_bucket(self, name):
        self._backend.create_bucket(name, "us-east-1")
        self.requests, self.fault, self.latency, self.most_in_flight = [], None, 0, 0
        return f"s3://{name}"

    def put(self, url, data):
        self._backend.put_object(*_split(url), data if isinstance(data, bytes) else data.encode())

    def delete(self, url):
        self._backend.delete_object(*_split(url))

    def objects(self, bucket):
        """The bytes of every object in a bucket, by key."""
        keys = self._backend.get_bucket(bucket.removeprefix("s3://")).keys
        return {name: keys[name].value for name in sorted(keys)}

    def downloads(self):
        """The GETs of objects since the last call."""
        requests, self.requests = self.requests, []
        return [it for it in requests if it.method == "GET" and "list-type" not in it.query]

    @contextmanager
    def _counted(self):
        with self._lock:
            self.in_flight += 1
            self.most_in_flight = max(self.most_in_flight, self.in_flight)
        yield
        with self._lock:
            self.in_flight -= 1

    def _serve(self, environ, start_response):
        names = "REQUEST_METHOD", "PATH_INFO", "QUERY_STRING", "HTTP_RANGE"
        request = Request(*map(environ.get, names))
        self.requests.append(request)
        with self._counted():
            time.sleep(self.latency)
            fault = self.fault and self.fault(request)
        if isinstance(fault, tuple):
            environ["wsgi.input"].read(int(environ.get("CONTENT_LENGTH") or 0))
            body = f"<Error><Code>{fault[1]}</Code><Message>{fault[1]}</Message></Error>".encode()
            start_response(f"{fault[0]} Error", [("Content-Length", str(len(body)))])
            return [b"" if request.method == "HEAD" else body]
        with self._lock:  # moto's objects are not safe to read from two threads
            body = b"".join(self._moto(environ, start_response))
        return [body[: len(body) // 2] if fault == "drop" else body]


def _split(url):
    return url.removeprefix("s3://").split("/", 1)

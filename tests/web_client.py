"""Talks to the app of examples/serve.py on loopback."""

import contextlib
import json
from http.client import HTTPConnection

import pytest


class Client:
    def __init__(self, port):
        self.port = port

    @contextlib.contextmanager
    def sent(self, path, body=None):
        """The connection of a request, which is closed when the block ends. Bytes are sent as they are."""
        data = body if isinstance(body, bytes | None) else json.dumps(body)
        with contextlib.closing(HTTPConnection("127.0.0.1", self.port, timeout=300)) as connection:
            connection.request("GET" if body is None else "POST", path, data, {"Content-Type": "application/json"})
            yield connection

    def ask(self, path, body=None, status=200):
        with self.sent(path, body) as connection:
            response = connection.getresponse()
            text = response.read()
        assert response.status == status, text
        return json.loads(text, parse_constant=lambda name: pytest.fail(f"{name} is not JSON"))

    def generate(self, prompt, **params):
        return self.ask("/generate", {"prompt": prompt, **params})

    def pids(self):
        return [worker["pid"] for worker in self.ask("/workers")]

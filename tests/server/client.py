"""Plain HTTP, for what the real clients hide or would never send."""

import contextlib
import json
from http.client import HTTPConnection

import openai
import pytest


class Client:
    def __init__(self, url, **headers):
        self.url, self._headers = url, {"Content-Type": "application/json", **headers}
        self.openai = openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.openai.close()

    @contextlib.contextmanager
    def sent(self, path, body=None, **headers):
        """The connection of a request, which is closed when the block ends. Only a dict is turned into JSON."""
        data = json.dumps(body) if isinstance(body, dict) else body
        with contextlib.closing(HTTPConnection(self.url.removeprefix("http://"), timeout=300)) as connection:
            connection.request("GET" if body is None else "POST", path, data, self._headers | headers)
            yield connection

    def ask(self, path, body=None, status=200, **headers):
        with self.sent(path, body, **headers) as connection:
            return answer_of(connection, status)

    def refusal(self, path, body=None, status=400, **headers):
        """The error's message."""
        error = self.ask(path, body, status, **headers)["error"]
        assert error.keys() == {"message", "type", "param", "code"} and error["code"] == status
        return error["message"]

    def events(self, path, body):
        with self.sent(path, body | {"stream": True}) as connection:
            return events_of(connection.getresponse())

    def generate(self, token_ids, **params):
        return self.ask("/inference/v1/generate", {"token_ids": token_ids, "sampling_params": params})


def answer_of(connection, status=200):
    response = connection.getresponse()
    text = response.read()
    assert response.status == status, text
    return _parse(text) if text else None


def events_of(response):
    assert response.status == 200 and response.headers.get_content_type() == "text/event-stream", response.read()
    *events, done, rest = response.read().split(b"\n\n")
    assert (done, rest) == (b"data: [DONE]", b"")
    return [_parse(event.removeprefix(b"data: ")) for event in events]


def _parse(text):
    return json.loads(text, parse_constant=lambda name: pytest.fail(f"{name} is not JSON"))

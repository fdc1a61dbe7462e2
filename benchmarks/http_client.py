"""The client of the variant `http`. It reads a list of requests from stdin, sends all at once, and prints the seconds.

The time includes connecting, and parsing every answer. It needs only the standard library.
"""

import asyncio
import json
import sys
import time
from urllib.parse import SplitResult, urlsplit


async def generate(url: SplitResult, request: dict) -> None:
    body = json.dumps(request).encode()
    reader, writer = await asyncio.open_connection(url.hostname, url.port)
    head = f"POST /inference/v1/generate HTTP/1.1\r\nHost: {url.netloc}\r\nConnection: close\r\n"
    writer.write(f"{head}Content-Type: application/json\r\nContent-Length: {len(body)}\r\n\r\n".encode() + body)
    status, _, answer = (await reader.read()).partition(b"\r\n\r\n")
    writer.close()
    assert status.startswith(b"HTTP/1.1 200"), answer
    (choice,) = json.loads(answer)["choices"]
    assert len(choice["token_ids"]) == len(choice["logprobs"]["content"]) == request["sampling_params"]["max_tokens"]


async def main() -> None:
    url, requests = urlsplit(sys.argv[1]), json.load(sys.stdin)
    start = time.perf_counter()
    await asyncio.gather(*(generate(url, request) for request in requests))
    print(time.perf_counter() - start)


if __name__ == "__main__":
    asyncio.run(main())

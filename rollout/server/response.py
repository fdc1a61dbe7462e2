"""Runs a `Generation` and sends its answer, whole or as server-sent events, for as long as its client is there."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator
from concurrent.futures import Future
from typing import Any

from fastapi import Response
from pydantic_core import to_json
from starlette.types import Receive, Scope, Send

from ..engine.client.stream_buffer import StreamBuffer
from ..engine.protocol import Sample
from ..errors import RolloutError
from .errors import ApiError, error_body
from .gate import SPARE, Started
from .generation import Generation

_EVENT_HEADERS = [(b"content-type", b"text/event-stream; charset=utf-8"), (b"cache-control", b"no-cache")]
_SMALL_PART_TOKENS = 64
"""A longer part, which a slow reader gets, is turned into JSON in a thread."""


class GenerationResponse(Response):
    """The work happens while the response is sent, since only then can a disconnect be seen."""

    def __init__(self, generation: Generation) -> None:
        super().__init__()
        self._generation = generation

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        state = self._generation.state
        if SPARE in scope.get("state", ()) and (state.gate.is_closed or state.is_updating):
            # It would keep out the call that it waits for.
            message = "generation is paused, and the last connections are kept for control calls; try again later"
            raise ApiError(429, message, headers={"Retry-After": "1"})
        with state.gate.admit(self._generation.samples):
            answering = asyncio.create_task(self._answer(scope, receive, send))
            watching = asyncio.create_task(until_disconnect(receive))
            try:
                await asyncio.wait([answering, watching], return_when=asyncio.FIRST_COMPLETED)
            finally:
                answering.cancel()
                watching.cancel()
            await asyncio.wait([answering])
            if not answering.cancelled():
                answering.result()

    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        generation = self._generation
        await generation.state.gate.prepare(generation.prepare, generation.tokenises)
        started = await generation.state.gate.start(generation.submit)
        try:
            if started.scoring:
                await asyncio.to_thread(generation.set_scores, [await future for future in started.scoring])
            if generation.streams:
                return await self._send_events(started, send)
            samples = [sample for future in started.generating for sample in await future]
            body = await asyncio.to_thread(self._whole, samples or self._empty_samples())
            await Response(body, media_type="application/json")(scope, receive, send)
        finally:
            started.cancel()

    def _empty_samples(self) -> list[Sample]:
        """Of a request that only scores its prompts."""
        return [Sample(finish_reason="length")] * self._generation.samples

    def _whole(self, samples: list[Sample]) -> bytes:
        generation = self._generation
        answer = generation.envelope([generation.choice(*each) for each in enumerate(samples)], first=True)
        return to_json(answer | {"usage": generation.usage(sum(len(sample.tokens) for sample in samples))})

    async def _send_events(self, started: Started, send: Send) -> None:
        async def send_event(data: bytes, more: bool = True) -> None:
            await send({"type": "http.response.body", "body": b"data: %b\n\n" % data, "more_body": more})

        async with contextlib.aclosing(self._chunks(started)) as chunks:
            first = await anext(chunks)  # up to here, an error can have its own status
            await send({"type": "http.response.start", "status": 200, "headers": list(_EVENT_HEADERS)})
            await send_event(first)
            try:
                async for chunk in chunks:
                    await send_event(chunk)
            except RolloutError as error:
                await send_event(error_body(error))
        await send_event(b"[DONE]", more=False)

    async def _chunks(self, started: Started) -> AsyncGenerator[bytes, None]:
        generation, options = self._generation, self._generation.stream_options
        tokens, first = 0, True

        def chunk(index: int, part: Sample) -> bytes:
            usage = generation.usage(tokens) if options.include_usage and options.continuous_usage_stats else None
            return to_json(generation.envelope([generation.choice(index, part)], first) | {"usage": usage})

        async for index, part in self._parts(started):
            tokens += len(part.tokens)
            small = len(part.tokens) <= _SMALL_PART_TOKENS and not (first or part.finish_reason)
            yield chunk(index, part) if small else await asyncio.to_thread(chunk, index, part)
            first = False
        if options.include_usage:
            yield to_json(generation.envelope([], first=False) | {"usage": generation.usage(tokens)})

    async def _parts(self, started: Started) -> AsyncGenerator[tuple[int, Sample], None]:
        """Each with the index of its choice, in the order in which they come."""
        generation = self._generation
        if not started.generating:
            for each in enumerate(self._empty_samples()):
                yield each
            return
        buffers = [job.stream for job in generation.jobs if job.stream]
        news: asyncio.Queue[int] = asyncio.Queue()

        def watch(number: int) -> None:
            asyncio.wrap_future(buffers[number].news()).add_done_callback(lambda _: news.put_nowait(number))

        for number, future in enumerate(started.generating):
            _end_with(future, buffers[number])
            watch(number)
        unfinished = len(buffers)
        while unfinished:
            future = started.generating[number := await news.get()]
            ended = future.done()
            while unread := buffers[number].take():
                index, part = unread
                if part.error:
                    raise part.error
                yield number * generation.sampling.n + index, part
            if ended:
                future.result()
                unfinished -= 1
            else:
                watch(number)


def _end_with(future: Future[Any], buffer: StreamBuffer) -> None:
    Future.add_done_callback(future, lambda _: buffer.end())


async def until_disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass

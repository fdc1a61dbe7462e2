"""What `stream` returns: a request's tokens as they come, for threads and asyncio alike."""

import asyncio
import contextlib
import threading
import weakref
from array import array
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import Future
from typing import Any, Self

from ...common.deadline import in_thread
from ..detokenizer import DeltaText
from ..outputs import Delta, RequestOutput
from .future import RequestFuture
from .stream_buffer import StreamBuffer


class RequestStream:
    """An iterator of `Delta`s, also with `async for`. Closing it, or dropping it, aborts the request.

    A delta has all that its sample has gained since the last one, so a slow reader gets fewer and longer ones.
    """

    def __init__(
        self,
        future: RequestFuture[RequestOutput],
        buffer: StreamBuffer,
        new_text: Callable[[], DeltaText] | None,
        check_may_wait: Callable[[], None],
    ) -> None:
        self._future, self._buffer, self._new_text, self._check_may_wait = future, buffer, new_text, check_may_wait
        self._texts: dict[int, DeltaText] = {}
        self._reading, self._closed = threading.Lock(), False
        # The garbage collector may run while its thread holds any lock, so another thread aborts.
        when_dropped = weakref.finalize(self, in_thread, future.abort)
        when_dropped.atexit = False

        def on_done(_: Future) -> None:
            when_dropped.detach()
            buffer.end()

        Future.add_done_callback(future, on_done)  # not in the caller's event loop, which may be blocked

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Delta:
        with self._closing_if_interrupted():
            while (delta := self._take(StopIteration)) is None:
                self._check_may_wait()
                self._buffer.news().result()
        return delta

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Delta:
        with self._closing_if_interrupted():
            while (delta := self._take(StopAsyncIteration)) is None:
                await asyncio.wrap_future(self._buffer.news())
        return delta

    def result(self, timeout: float | None = None) -> RequestOutput:
        """Wait for the end of the request, whether or not its deltas are read. Awaiting the stream does the same."""
        if not self._future.done():
            self._check_may_wait()
        return self._future.result(timeout)

    def __await__(self) -> Generator[Any, None, RequestOutput]:
        with self._closing_if_interrupted():  # cancelling the future itself would discard the result
            return (yield from asyncio.shield(asyncio.wrap_future(self._future)).__await__())

    def abort(self) -> None:
        """End the request soon. The iteration goes on, up to a last delta for each sample."""
        self._future.abort()

    def close(self) -> None:
        """Abort the request and end the iteration. `result` still gives all that was generated."""
        self._closed = True
        self.abort()
        self._buffer.end()

    async def aclose(self) -> None:
        self.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        self.close()

    def _take(self, end: type[Exception]) -> Delta | None:
        """Gives None if there is no news yet."""
        with self._reading:
            if self._closed:
                raise end
            ended = self._future.done()
            if unread := self._buffer.take():
                index, part = unread
                return Delta(
                    index=index,
                    token_ids=part.tokens.tolist(),
                    logprobs=part.logprobs.tolist(),
                    sampler_logprobs=part.sampler_logprobs.tolist(),
                    weight_versions=part.versions.tolist(),
                    text=self._text(index, part.tokens, last=bool(part.finish_reason)),
                    finish_reason=part.finish_reason or None,
                )
        if ended:
            raise self._future.exception() or end
        return None

    def _text(self, index: int, tokens: array, last: bool) -> str | None:
        if self._new_text is None:
            return None
        text = self._texts.pop(index, None) or self._new_text()
        if not last:
            self._texts[index] = text
        return text.add(tokens, last)

    @contextlib.contextmanager
    def _closing_if_interrupted(self) -> Iterator[None]:
        try:
            yield
        except (KeyboardInterrupt, asyncio.CancelledError):
            self.close()
            raise

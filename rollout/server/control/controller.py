"""What the control routes share. A route gets it by taking an argument of the type `Control`."""

import asyncio
import contextlib
import os
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

from fastapi import Depends, Request

from ...common.deadline import in_thread
from ...errors import RolloutError
from ..errors import ApiError
from ..state import ServerState
from .trainer import TrainerConnection

PauseMode = Literal["abort", "wait", "keep"]
_Result = TypeVar("_Result")


async def off_loop(function: Callable[..., _Result], *args: Any) -> _Result:
    """On a thread of its own: it must not queue behind tokenising, nor keep the process from exiting."""
    return await asyncio.wrap_future(in_thread(function, *args))


class Controller:
    """Its methods must be called in the server's event loop."""

    def __init__(self, state: ServerState) -> None:
        self.engine, self.options, self._state = state.engine, state.options, state
        self.session = state.engine._connection()
        root = state.options.checkpoint_root
        self.checkpoint_root = None if root is None else Path(os.path.realpath(os.path.expanduser(root)))
        self.pause_is_sleep = False
        """Whether the pause was asked for as a sleep of level 0."""
        self._pausing, self._frozen = asyncio.Lock(), False
        self._newest: TrainerConnection | None = None
        """The last trainer that has asked to connect."""

    @property
    def is_paused(self) -> bool:
        return self._state.gate.is_closed

    @property
    def keeps_requests(self) -> bool:
        return self._frozen

    @property
    def trainer(self) -> TrainerConnection:
        if not self._state.trainer:
            raise ApiError(409, "no trainer is connected; call /init_weight_transfer_engine first")
        return self._state.trainer

    async def pause(self, mode: PauseMode, clear_cache: bool) -> None:
        async with self._pausing:
            await self._state.gate.close()
            if mode == "abort":
                self._state.gate.abort_all()
            await self._freeze(mode == "keep")
        if mode != "keep":
            try:
                await asyncio.wait_for(self._state.gate.drain(), seconds := self.options.control_timeout)
            except TimeoutError:
                message = f"requests are still running after {seconds:g} s; new ones are held back until /resume"
                raise ApiError(409, message) from None
        if clear_cache:
            await off_loop(self.session.clear_cache, mode == "keep")

    async def resume(self) -> None:
        async with self._pausing:
            try:
                await self._freeze(False)
            finally:
                self.pause_is_sleep = False
                self._state.gate.open()

    async def connect(self, trainer: TrainerConnection) -> None:
        """The trainer before stays connected until the new one has been found."""
        waiting, self._newest = self._newest, trainer
        if waiting and waiting is not self._state.trainer:
            # It would take the new one's place in a store at the same port.
            await off_loop(waiting.close, "another trainer has asked to connect")
        await off_loop(trainer.meet)
        earlier, self._state.trainer = self._state.trainer, trainer
        if earlier:
            await off_loop(earlier.close, "another trainer has connected")
        await off_loop(trainer.join)

    async def disconnect(self, reason: str) -> None:
        for trainer in filter(None, {self._state.trainer, self._newest}):
            await off_loop(trainer.close, reason)

    def require_no_update(self) -> None:
        """The call would wait for that update, whose trainer may be waiting for the call."""
        if self._state.is_updating:
            raise ApiError(409, "a weight update is open; call /finish_weight_update first")

    async def close(self) -> None:
        """The engine may outlive the server, so it is left neither locked nor frozen."""
        await self.disconnect("the server is shutting down")
        with contextlib.suppress(RolloutError):  # the engine has ended
            await self.resume()

    async def _freeze(self, frozen: bool) -> None:
        if frozen or self._frozen:
            self._frozen = True  # for all that is known, if the call fails
            await off_loop(self.session.freeze, frozen)
            self._frozen = frozen


async def _controller_of(request: Request) -> Controller:
    return request.app.state.controller


Control = Annotated[Controller, Depends(_controller_of)]

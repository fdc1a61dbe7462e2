"""Pausing, sleeping and emptying the prefix cache."""

from collections.abc import Callable
from functools import partial
from typing import Annotated, Literal

from fastapi import APIRouter, Query

from ...errors import RolloutError
from ..errors import ApiError
from .controller import Control, Controller, PauseMode, off_loop
from .schemas import ResetRequest

_Tags = Annotated[list[Literal["weights", "kv_cache", "scheduling"]] | None, Query()]

router = APIRouter()


@router.post("/pause")
async def pause(
    control: Control, mode: PauseMode = "abort", clear_cache: bool = True, wait_for_inflight_requests: bool = False
) -> dict[str, str]:
    await control.pause("wait" if wait_for_inflight_requests else mode, clear_cache)
    return {"status": "paused"}


@router.post("/resume")
async def resume(control: Control) -> dict[str, str]:
    await control.resume()
    return {"status": "resumed"}


@router.get("/is_paused")
async def is_paused(control: Control) -> dict[str, bool]:
    return {"is_paused": control.is_paused}


@router.post("/sleep")
async def sleep(
    control: Control, level: Annotated[int, Query(ge=0, le=2)] = 1, mode: PauseMode | None = None, tags: _Tags = None
) -> dict[str, str]:
    """Level 0 only pauses, level 1 moves the weights to host memory, and level 2 drops them.

    SkyRL may send `tags`, which have no effect here or in vLLM.
    """
    mode = mode or ("keep" if control.keeps_requests else "abort")
    if level:
        await _change(control, partial(control.engine.sleep, level == 1, running=mode))
    else:
        await control.pause(mode, clear_cache=False)
        control.pause_is_sleep = True
    return {"status": "asleep"}


@router.post("/wake_up")
async def wake_up(control: Control, tags: _Tags = None) -> dict[str, str]:
    """The tag `weights` needs no action: an update takes their memory itself, and `kv_cache` wakes everything."""
    asleep = await _is_asleep(control)
    if asleep and tags and "kv_cache" not in tags:
        return {"status": "asleep"}
    if asleep:
        await _change(control, control.engine.wake_up)
    if not tags or {"kv_cache", "scheduling"} & set(tags):
        await control.resume()
    return {"status": "asleep" if control.pause_is_sleep else "awake"}


@router.get("/is_sleeping")
async def is_sleeping(control: Control) -> dict[str, bool]:
    return {"is_sleeping": control.pause_is_sleep or await _is_asleep(control)}


@router.post("/reset_prefix_cache")
async def reset_prefix_cache(
    control: Control,
    body: ResetRequest | None = None,
    reset_running_requests: bool = False,
    reset_external: bool = False,
) -> dict[str, bool]:
    """There is no external cache. SkyRL sends `reset_running_requests` in the body."""
    await off_loop(control.session.clear_cache, reset_running_requests or bool(body and body.reset_running_requests))
    return {"success": True}


async def _is_asleep(control: Controller) -> bool:
    return bool((await off_loop(control.engine.stats))["sleeping_replicas"])


async def _change(control: Controller, sleep_or_wake: Callable[..., None]) -> None:
    control.require_no_update()
    try:
        await off_loop(partial(sleep_or_wake, timeout=control.options.control_timeout))
    except RolloutError as error:
        raise ApiError(409, str(error)) from error

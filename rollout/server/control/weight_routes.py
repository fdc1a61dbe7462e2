"""Updating the weights: from a trainer's broadcasts, as in vLLM, or from a folder."""

import asyncio
from collections.abc import Coroutine
from typing import Any

from fastapi import APIRouter, Request

from ...common.deadline import in_thread
from ...common.failures import BadWeightError, failing_as
from ...errors import InvalidRequestError, WeightSyncError
from ..errors import ApiError
from ..response import until_disconnect
from .checkpoints import confined_folder, read_update
from .controller import Control, off_loop
from .schemas import CheckpointRequest, FinishRequest, InitRequest, StartRequest, UpdateRequest
from .trainer import TrainerConnection

router = APIRouter()


@router.get("/get_world_size")
async def get_world_size(control: Control, include_dp: bool = True) -> dict[str, int]:
    """The workers that are alive, or those of one replica."""
    workers = control.engine.workers()
    return {"world_size": sum(include_dp or worker.replica == workers[0].replica for worker in workers)}


@router.post("/init_weight_transfer_engine")
async def init_weight_transfer_engine(body: InitRequest, control: Control, request: Request) -> dict[str, str]:
    trainer = TrainerConnection(control.session, body.init_info, control.options)
    await _while_connected(request, trainer, control.connect(trainer))
    return {"message": "the workers have joined the group"}


@router.post("/start_weight_update")
async def start_weight_update(control: Control, body: StartRequest | None = None) -> dict[str, str]:
    await off_loop(control.trainer.start_update)
    return {"message": "the update is open"}


@router.post("/update_weights")
async def update_weights(body: UpdateRequest, control: Control, request: Request) -> dict[str, str]:
    trainer = control.trainer
    await _while_connected(request, trainer, off_loop(trainer.receive, body.update_info))
    return {"message": "the weights have been received"}


@router.post("/finish_weight_update")
async def finish_weight_update(control: Control, body: FinishRequest | None = None) -> dict[str, Any]:
    version = await off_loop(control.trainer.finish_update, body.version if body else None)
    return {"message": "the update has been committed", "weight_version": version}


@router.post("/shutdown_weight_transfer_engine")
async def shutdown_weight_transfer_engine(control: Control) -> dict[str, str]:
    await control.disconnect("the trainer has shut the transfer down")
    return {"message": "the workers have left the group"}


@router.post("/update_weights_from_disk")
async def update_weights_from_disk(body: CheckpointRequest, control: Control) -> dict[str, Any]:
    if (root := control.checkpoint_root) is None:
        raise ApiError(403, "updates from disk need --checkpoint-root (or the option checkpoint_root)")
    control.require_no_update()

    def update() -> int:
        with failing_as(InvalidRequestError, "reading the checkpoint"):
            weights = read_update(confined_folder(root, body.model_path), control.session.model)
        seconds = control.options.control_timeout
        return control.engine.update_weights(weights, version=body.version, running="keep", timeout=seconds).version

    try:
        version = await off_loop(update)
    except WeightSyncError as error:
        raise ApiError(400 if isinstance(error.__cause__, BadWeightError) else 409, str(error)) from error
    return {"success": True, "message": "the update has been committed", "weight_version": version}


async def _while_connected(request: Request, trainer: TrainerConnection, call: Coroutine[Any, Any, None]) -> None:
    """A trainer that hangs up has died or given up, so its connection is closed, which ends the call."""

    async def watch() -> None:
        await until_disconnect(request.receive)
        in_thread(trainer.close, "the trainer has hung up")

    watching = asyncio.create_task(watch())
    try:
        await call
    finally:
        watching.cancel()

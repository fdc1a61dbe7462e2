"""The routes that change nothing. Every server has them, since TRL reads them before it generates."""

from typing import Any, Literal

from fastapi import APIRouter, Response
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest

from ..state import State
from .controller import off_loop
from .metrics import Metrics
from .releases import NEWEST

router = APIRouter()


@router.get("/version")
async def version() -> dict[str, str]:
    """Clients compare `version` with vLLM's releases, to learn what they may ask for."""
    return {"version": NEWEST, "engine": "rollout"}


@router.get("/server_info")
async def server_info(state: State, config_format: Literal["text", "json"] = "text") -> dict[str, Any]:
    """The fields of vLLM's config that trainers read."""
    stats, workers = await off_loop(state.engine.stats), state.engine.workers()
    ranks = max(worker.rank for worker in workers) + 1
    config = {
        "model_config": {
            "served_model_name": state.model_name,
            "dtype": str(state.model.manifest.dtype),
            "max_model_len": state.model.max_model_len,
            "logprobs_mode": "processed_logprobs",
            "return_sampling_mask": state.options.return_sampling_mask,
        },
        "parallel_config": {
            "tensor_parallel_size": ranks,
            "pipeline_parallel_size": 1,
            "data_parallel_size": stats["replicas"],
            "world_size": ranks,
        },
        "lora_config": None,
        "weight_transfer_config": {"backend": "nccl"} if state.options.control else None,
    }
    return {
        "vllm_config": config if config_format == "json" else str(config),
        "weight_version": stats["weight_version"],
    }


@router.get("/metrics", response_class=Response)
async def metrics(state: State) -> Response:
    found = Metrics(state.model_name, await off_loop(state.engine.replica_stats), state.gate.held_requests)
    return Response(generate_latest(found), media_type=CONTENT_TYPE_PLAIN_0_0_4)

"""What generation returns, and its form as tensors for a loss."""

from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np
import torch

from ..common import validate
from ..errors import InvalidRequestError
from .params import SamplingParams


@dataclass
class Completion:
    """One sample. docs/generation.md gives each field's exact meaning."""

    index: int
    token_ids: list[int]
    logprobs: list[float]
    sampler_logprobs: list[float]
    weight_versions: list[int]
    finish_reason: str
    stop_reason: int | str | None
    text: str | None
    top_logprobs: list[dict[int, float]] | None = None
    kept_ids: list[list[int]] | None = None
    routed_experts: np.ndarray | None = field(default=None, compare=False)


@dataclass
class RequestOutput:
    """A prompt's samples. `seed` is the one that was used, also if `params` named none."""

    prompt_token_ids: list[int]
    params: SamplingParams
    seed: int
    outputs: list[Completion]


def to_tensors(
    outputs: RequestOutput | Iterable[RequestOutput], *, pad_token_id: int = 0, device: torch.device | str = "cpu"
) -> dict[str, torch.Tensor]:
    """One right-padded row per sample: its prompt, then its completion.

    Column `t` of `completion_mask`, `logprobs`, `sampler_logprobs` and `weight_versions` is about `input_ids[:, t]`,
    and is 0 outside the completion. So their `[:, 1:]` lines up with a model's `logits[:, :-1]`. `group_ids` numbers
    the distinct prompts in the order of their first appearance. If all samples have `routed_experts`, so has
    the result: column `t` holds the experts that `input_ids[:, t]` went to, and -1 where there are none.
    """
    pad_token_id = validate.integer(InvalidRequestError, "pad_token_id", pad_token_id, 0)
    groups: dict[tuple[int, ...], int] = {}
    rows = []
    for i, output in enumerate([outputs] if isinstance(outputs, RequestOutput) else outputs):
        if not isinstance(output, RequestOutput):
            raise InvalidRequestError(f"output {i} is a {type(output).__name__}, not a RequestOutput")
        group = groups.setdefault(tuple(output.prompt_token_ids), len(groups))
        rows += [(group, output.prompt_token_ids, completion) for completion in output.outputs]

    shape = (len(rows), max((len(prompt) + len(completion.token_ids) for _, prompt, completion in rows), default=0))
    dtypes = dict.fromkeys(("input_ids", "attention_mask", "completion_mask", "weight_versions"), torch.int64)
    dtypes |= dict.fromkeys(("logprobs", "sampler_logprobs"), torch.float32)
    batch = {name: torch.zeros(shape, dtype=dtype, device="cpu") for name, dtype in dtypes.items()}
    views = {name: tensor.numpy() for name, tensor in batch.items()}
    views["input_ids"][:] = pad_token_id
    for row, (_, prompt, completion) in enumerate(rows):
        start, stop = len(prompt), len(prompt) + len(completion.token_ids)
        views["input_ids"][row, :stop] = prompt + completion.token_ids
        views["attention_mask"][row, :stop] = views["completion_mask"][row, start:stop] = 1
        for name in ("logprobs", "sampler_logprobs", "weight_versions"):
            views[name][row, start:stop] = getattr(completion, name)
    batch["group_ids"] = torch.tensor([group for group, _, _ in rows], dtype=torch.int64)
    routes = [completion.routed_experts for _, _, completion in rows if completion.routed_experts is not None]
    if rows and len(routes) == len(rows):
        batch["routed_experts"] = torch.full((*shape, *routes[0].shape[1:]), -1, dtype=torch.int16, device="cpu")
        for padded, experts in zip(batch["routed_experts"].numpy(), routes, strict=True):
            padded[: len(experts)] = experts
    return {name: tensor.to(device) for name, tensor in batch.items()}

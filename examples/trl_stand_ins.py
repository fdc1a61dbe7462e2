"""Lets TRL's `AsyncGRPOTrainer` train on the CPU, or on a GPU with no access to the hub's FlashAttention kernel."""

import itertools
from types import SimpleNamespace

import torch
from torch.nn.functional import scaled_dot_product_attention
from trl.trainer import async_grpo_trainer


def attend(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    *,
    cu_seqlens_q: torch.Tensor,
    cu_seqlens_k: torch.Tensor,
    softmax_scale: float | None,
    window_size: tuple[int, int],
    softcap: float | None = None,
    **_: object,
) -> torch.Tensor:
    """Causal attention over packed `[tokens, heads, size]`. A sequence's queries belong to its last keys."""
    if softcap or window_size != (-1, -1):
        raise NotImplementedError("this attention has neither a soft cap nor a sliding window")
    parts, bounds = [], (itertools.pairwise(ends.tolist()) for ends in (cu_seqlens_q, cu_seqlens_k))
    for queries, keys in zip(*bounds, strict=True):
        q, k, v = (x[slice(*span)].transpose(0, 1) for x, span in ((query, queries), (key, keys), (value, keys)))
        mask = q.new_ones(q.shape[1], k.shape[1], dtype=torch.bool).tril(k.shape[1] - q.shape[1])
        parts.append(scaled_dot_product_attention(q, k, v, mask, scale=softmax_scale, enable_gqa=True))
    return torch.cat(parts, dim=1).transpose(0, 1)


def install_stand_ins() -> None:
    if not torch.cuda.is_available():  # TRL asks the GPU for its name, to look up its speed
        async_grpo_trainer.get_peak_flops_per_device = lambda *_: None
    async_grpo_trainer._flash_attn = lambda *_: SimpleNamespace(flash_attn_varlen_func=attend)

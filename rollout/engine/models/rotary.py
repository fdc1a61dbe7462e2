"""The angles of rotary position embeddings."""

import copy
from typing import Any

import torch

STATIC_ROPE = ("default", "linear", "llama3", "yarn")
"""The other kinds change with the length of the sequence, so cached keys would go stale."""


def context_limit(config: Any) -> int:
    """Qwen's recipe for YaRN leaves `max_position_embeddings` as it was."""
    limit, rope = config.max_position_embeddings, getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") != "yarn" or not rope.get("factor"):
        return limit
    return max(limit, int(rope["factor"] * rope.get("original_max_position_embeddings", limit)))


def rotary_table(config: Any, head_dim: int, length: int) -> torch.Tensor:
    """Each position's cosines and then its sines, in fp32 on the CPU, so that all devices get the same bits.

    A row is as long as the part of a head that is rotated.
    """
    cpu, rope = torch.device("cpu"), config.rope_parameters
    if rope["rope_type"] == "default":
        rotated = int(head_dim * (rope.get("partial_rotary_factor") or 1))
        exponents = torch.arange(0, rotated, 2, dtype=torch.float32, device=cpu) / rotated
        frequencies, scale = 1.0 / rope["rope_theta"] ** exponents, 1.0
    else:
        from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

        config = copy.copy(config)
        config.head_dim = head_dim  # Mixtral's is None
        frequencies, scale = ROPE_INIT_FUNCTIONS[rope["rope_type"]](config)
    angles = torch.arange(length, dtype=torch.float32, device=cpu)[:, None] * frequencies.to(cpu)
    # When several threads share a process's first cosines, MKL now and then gets one thread's part wrong by 1e-4.
    torch.zeros(1, dtype=torch.float32, device=cpu).cos()
    return torch.cat([angles.cos(), angles.sin()], dim=1) * scale

"""A trainer's padded batch in the form that the engine's kernels take."""

from typing import Any

import numpy as np
import torch

from ..engine.models.rotary import rotary_table
from ..engine.models.spec import ModelSpec
from ..errors import InvalidRequestError
from ..kernels.attention_plan import STRIDE, AttentionMetadata, plan_prefill
from ..kernels.backend import power_of_two
from ..kernels.delta_backward import Chunks, plan_chunks
from ..kernels.kv_layout import PAGE
from ..kernels.state_layout import StateMetadata, StateSpec, Wave
from ..weights.arithmetic import Arithmetic


def real_tokens(attention_mask: Any, shape: torch.Size) -> np.ndarray:
    """A checked mask, as booleans on the host."""
    if attention_mask is None:
        return np.ones(shape, dtype=bool)
    if not isinstance(attention_mask, torch.Tensor) or attention_mask.shape != shape:
        found = tuple(attention_mask.shape) if hasattr(attention_mask, "shape") else type(attention_mask).__name__
        raise InvalidRequestError(f"attention_mask must be a tensor of shape {tuple(shape)}, not {found}")
    mask = attention_mask.detach().cpu()
    if not ((mask == 0) | (mask == 1)).all():
        raise InvalidRequestError("attention_mask must hold only 0 and 1")
    return (mask == 1).numpy()


def _sequence_lengths(real: np.ndarray, position_ids: torch.Tensor | None) -> np.ndarray:
    """A sequence starts with each row, and wherever the positions of real tokens return to 0."""
    row = real.nonzero()[0]
    starts = np.diff(row, prepend=-1) > 0
    if position_ids is not None and position_ids.ndim == 3:  # Qwen3.5's, with axes for time, height and width
        if ((position_ids != position_ids[0]).cpu().numpy() & real).any():
            raise InvalidRequestError("an aligned model takes only text, but these position_ids are those of an image")
        position_ids = position_ids[0]
    if position_ids is not None:
        if position_ids.shape not in (real.shape, (1, real.shape[1])):
            raise InvalidRequestError(f"position_ids must have shape {real.shape}, not {tuple(position_ids.shape)}")
        positions = np.broadcast_to(position_ids.cpu().numpy(), real.shape)[real]
        starts |= positions == 0
        if (np.diff(positions, prepend=0)[~starts] != 1).any():
            raise InvalidRequestError("position_ids must rise by 1 from one real token to the next, or return to 0")
    return np.diff(np.flatnonzero(starts), append=len(row))


class Packing:
    """The real tokens, laid end to end. Each is a page of its own, which is also how FlashAttention lays them out.

    It is no tuple or dataclass, since FSDP casts the tensors that it finds in those.
    """

    def __init__(
        self, real: np.ndarray, lengths: np.ndarray, spec: ModelSpec, arithmetic: Arithmetic, cos_sin: torch.Tensor
    ) -> None:
        def upload(values: np.ndarray) -> torch.Tensor:
            return torch.as_tensor(values, dtype=torch.int32, device=cos_sin.device)

        def own_pages(positions: np.ndarray) -> AttentionMetadata:
            """Line `i` of the table counts up from `i`, so a row's slot is its page less its position."""
            width = self.longest + STRIDE
            table = torch.arange(len(positions) + width, dtype=torch.int32, device=cos_sin.device).unfold(0, width, 1)
            return AttentionMetadata(table, upload(np.arange(len(positions)) - positions), upload(positions), None)

        ranks, self.fp8_cache = arithmetic.tensor_parallel_size, arithmetic.kv_cache_dtype == "fp8"
        self.lengths, self.longest, self.head_dim = lengths.tolist(), int(lengths.max()), spec.head_dim
        self._places, self._shape = None if real.all() else upload(np.flatnonzero(real)).long(), real.shape
        bounds = np.concatenate([[0], lengths.cumsum()])
        positions = np.arange(bounds[-1]) - bounds[:-1].repeat(lengths)
        self.bounds, work = upload(bounds), upload(plan_prefill(self.lengths, spec.heads // spec.kv_heads))
        self.batch = own_pages(positions)._replace(work=work)
        self.rank_rows = own_pages(positions.repeat(ranks)) if ranks > 1 else self.batch
        """With a row for each tensor-parallel rank of each token."""
        cos, sin = cos_sin[: self.longest].chunk(2, dim=1)
        self.rotation, self.reverse_rotation = cos_sin, torch.cat([cos, -sin], dim=1)
        if any(isinstance(mixer, StateSpec) for mixer in spec.mixers):
            count, blocks = len(lengths), np.flatnonzero(positions % PAGE == 0)
            table, entries = upload(np.tile([[-1], [0]], (count, 1, 1))), upload(np.arange(count).repeat(lengths))
            states = StateMetadata(table, entries, self.batch.positions, self.bounds, upload(blocks))
            self.segments = states, Wave(range(count), range(len(blocks)), range(len(positions)))
            self.chunks = Chunks(*map(upload, plan_chunks(positions)))

    def pack(self, padded: torch.Tensor) -> torch.Tensor:
        """From `[rows, columns, ...]` to `[1, tokens, ...]`."""
        flat = padded.flatten(0, 1)
        return (flat if self._places is None else flat.index_select(0, self._places))[None]

    def unpack(self, packed: torch.Tensor) -> torch.Tensor:
        """Back again, with zeros for padding."""
        flat = packed.squeeze(0)
        if self._places is not None:
            flat = flat.new_zeros(self._shape[0] * self._shape[1], flat.shape[1]).index_copy(0, self._places, flat)
        return flat.unflatten(0, self._shape)


class Packer:
    """Packs one model's batches. Its rotary table is no buffer, which `model.to` would round."""

    def __init__(self, config: Any, spec: ModelSpec, arithmetic: Arithmetic) -> None:
        self._config, self._spec, self._arithmetic, self._table = config, spec, arithmetic, torch.empty(0, device="cpu")

    def __call__(self, inputs: torch.Tensor, attention_mask: Any, position_ids: torch.Tensor | None) -> Packing:
        spec = self._spec
        spec.check_for(inputs.device)
        self._arithmetic.check_for(inputs.device)
        real = real_tokens(attention_mask, inputs.shape[:2])
        real[0, 0] |= not real.any()  # a rank with nothing but padding must still join every collective
        lengths = _sequence_lengths(real, position_ids)
        if len(self._table) < lengths.max() or self._table.device != inputs.device:
            self._table = rotary_table(self._config, spec.head_dim, power_of_two(int(lengths.max()))).to(inputs.device)
        return Packing(real, lengths, spec, self._arithmetic, self._table)

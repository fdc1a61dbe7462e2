"""Outputs as padded tensors for a loss."""

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch

from ..common import validate
from ..errors import InvalidRequestError
from .limits import ID_AND_LOGPROB_BYTES, require_padding_room
from .outputs import Completion, RequestOutput

_PER_TOKEN = {"logprobs": np.float32, "sampler_logprobs": np.float32, "weight_versions": np.int64}


class _Span(NamedTuple):
    """Where a sample's tokens lie in the batch."""

    row: int
    columns: slice
    sample: Completion


class _Rows:
    def __init__(self) -> None:
        self.ids: list[list[int]] = []
        self.spans: list[_Span] = []

    def add(self, prompt: list[int], sample: Completion, may_extend: bool = False) -> None:
        """With `may_extend`, a prompt that starts with the whole of the last row goes on in that row."""
        if may_extend and prompt[: len(self.ids[-1])] == self.ids[-1]:
            self.ids.pop()
        self.spans.append(_Span(len(self.ids), slice(len(prompt), len(prompt) + len(sample.token_ids)), sample))
        self.ids.append(prompt + sample.token_ids)


def to_tensors(
    outputs: RequestOutput | Iterable[RequestOutput],
    *,
    group_ids: Iterable[int] | None = None,
    pad_token_id: int = 0,
    device: torch.device | str = "cpu",
) -> dict[str, torch.Tensor]:
    """One right-padded row per sample: its prompt, then its completion. docs/generation.md lists the keys.

    Column `t` of every tensor is about `input_ids[:, t]`, so `[:, 1:]` lines up with a model's `logits[:, :-1]`.
    `group_ids` has a number for each output. By default, the distinct prompts are numbered as they first appear.
    """
    outputs = _outputs([outputs] if isinstance(outputs, RequestOutput) else _listed("outputs", outputs), "output")
    rows, row_groups = _Rows(), []
    for output, group in zip(outputs, _groups(group_ids, outputs, "outputs"), strict=True):
        for sample in output.outputs:
            rows.add(output.prompt_token_ids, sample)
            row_groups.append(group)
    return _batch(rows, {"group_ids": row_groups}, pad_token_id, device)


def episodes_to_tensors(
    episodes: Iterable[Iterable[RequestOutput]],
    *,
    group_ids: Iterable[int] | None = None,
    pad_token_id: int = 0,
    device: torch.device | str = "cpu",
) -> dict[str, torch.Tensor]:
    """Like `to_tensors`, with one row per episode: the list of its turns' outputs, of one sample each.

    A turn whose prompt does not start with the whole turn before it starts another row. `episode_ids` gives each
    row's place in `episodes`. `group_ids` has a number for each episode, and by default numbers their first prompts.
    """
    checked = [_turns(episode, f"episode {i}") for i, episode in enumerate(_listed("episodes", episodes))]
    groups = _groups(group_ids, [turns[0] for turns in checked], "episodes")
    rows, episode_ids = _Rows(), list[int]()
    for episode, turns in enumerate(checked):
        for number, turn in enumerate(turns):
            rows.add(turn.prompt_token_ids, turn.outputs[0], may_extend=number > 0)
        episode_ids += [episode] * (len(rows.ids) - len(episode_ids))
    labels = {"group_ids": [groups[episode] for episode in episode_ids], "episode_ids": episode_ids}
    return _batch(rows, labels, pad_token_id, device)


def _listed(name: str, values: Any) -> list[Any]:
    if not isinstance(values, Iterable) or isinstance(values, str | Mapping) or getattr(values, "ndim", 1) == 0:
        raise InvalidRequestError(f"{name} must be a list, not a {type(values).__name__}")
    return list(values)


def _outputs(values: list[Any], kind: str) -> list[RequestOutput]:
    for i, output in enumerate(values):
        if not isinstance(output, RequestOutput):
            raise InvalidRequestError(f"{kind} {i} is a {type(output).__name__}, not a RequestOutput")
    return values


def _turns(episode: Any, name: str) -> list[RequestOutput]:
    if not (turns := _outputs(_listed(name, episode), f"{name}: turn")):
        raise InvalidRequestError(f"{name} has no turns")
    for i, turn in enumerate(turns):
        if len(turn.outputs) != 1:
            raise InvalidRequestError(
                f"{name}: turn {i} has {len(turn.outputs)} samples; keep the episode's own, with "
                "dataclasses.replace(output, outputs=[sample])"
            )
    return turns


def _groups(given: Any, outputs: list[RequestOutput], kind: str) -> list[int]:
    if given is None:
        numbers: dict[tuple[int, ...], int] = {}
        return [numbers.setdefault(tuple(output.prompt_token_ids), len(numbers)) for output in outputs]
    if len(groups := _listed("group_ids", given)) != len(outputs):
        raise InvalidRequestError(f"there are {len(outputs)} {kind}, but {len(groups)} group_ids")
    return [validate.integer(InvalidRequestError, "a group id", group, -(2**63), 2**63 - 1) for group in groups]


def _batch(
    rows: _Rows, labels: dict[str, list[int]], pad_token_id: int, device: torch.device | str
) -> dict[str, torch.Tensor]:
    pad_token_id = validate.integer(InvalidRequestError, "pad_token_id", pad_token_id, 0)
    shape = (len(rows.ids), max(map(len, rows.ids), default=0))
    dtypes = {"attention_mask": np.int64, "completion_mask": np.int64} | _PER_TOKEN
    batch: dict[str, np.ndarray] = {"input_ids": np.full(shape, pad_token_id, np.int64)}
    batch |= {name: np.zeros(shape, dtype) for name, dtype in dtypes.items()}
    for row, ids in enumerate(rows.ids):
        batch["input_ids"][row, : len(ids)], batch["attention_mask"][row, : len(ids)] = ids, 1
    for row, columns, sample in rows.spans:
        batch["completion_mask"][row, columns] = 1
        for name in _PER_TOKEN:
            batch[name][row, columns] = getattr(sample, name)
    batch |= {name: np.array(values, np.int64) for name, values in labels.items()}
    for name, pad in (("top_logprobs", _top_logprobs), ("kept_ids", _kept_ids), ("routed_experts", _routed_experts)):
        if rows.spans and all(getattr(span.sample, name) is not None for span in rows.spans):
            batch |= pad(rows.spans, shape)
    return {name: torch.from_numpy(values).to(device) for name, values in batch.items()}


def _top_logprobs(spans: list[_Span], shape: tuple[int, int]) -> dict[str, np.ndarray]:
    size = _padded_size(spans, "top_logprobs", shape, ID_AND_LOGPROB_BYTES)
    ids, logprobs = np.full(size, -1, np.int64), np.zeros(size, np.float32)
    for place, top in _candidates(spans, "top_logprobs"):
        ids[place], logprobs[place] = list(top), list(top.values())
    return {"top_ids": ids, "top_logprobs": logprobs}


def _kept_ids(spans: list[_Span], shape: tuple[int, int]) -> dict[str, np.ndarray]:
    ids = np.full(_padded_size(spans, "kept_ids", shape, entry_bytes=8), -1, np.int64)
    for place, kept in _candidates(spans, "kept_ids"):
        ids[place] = kept
    return {"kept_ids": ids}


def _candidates(spans: list[_Span], name: str) -> Iterator[tuple[tuple[int, int, slice], Any]]:
    """Each sampled token's entries in a field, and their place in the padded array."""
    for row, columns, sample in spans:
        for column, entries in enumerate(getattr(sample, name), columns.start):
            yield (row, column, slice(len(entries))), entries


def _padded_size(spans: list[_Span], name: str, shape: tuple[int, int], entry_bytes: int) -> tuple[int, int, int]:
    tokens = itertools.chain.from_iterable(getattr(span.sample, name) for span in spans)
    size = (*shape, max(map(len, tokens), default=0))
    require_padding_room(name, size, math.prod(size) * entry_bytes)
    return size


def _routed_experts(spans: list[_Span], shape: tuple[int, int]) -> dict[str, np.ndarray]:
    """A later turn has routes for the earlier ones too, but tokens keep those that they first went through."""
    routes: list[tuple[int, Any]] = [(span.row, span.sample.routed_experts) for span in spans]
    padded, filled = np.full((*shape, *routes[0][1].shape[1:]), -1, np.int16), [0] * shape[0]
    for row, experts in routes:
        padded[row, filled[row] : len(experts)] = experts[filled[row] :]
        filled[row] = max(filled[row], len(experts))
    return {"routed_experts": padded}

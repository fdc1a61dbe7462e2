"""The forward pass of an aligned model up to its head: transformers' own loop over the layers, on packed tokens."""

import dataclasses
import logging
from itertools import accumulate
from typing import Any

import torch

from ..errors import InvalidRequestError
from ..weights.arithmetic import Alignment
from .leaves import in_compute_dtype
from .packing import Packer
from .watch import Watch

_CACHE_NAMES = ("cache", "past_key_values")
"""transformers has renamed it."""


class NoCache:
    """Stands where transformers would return a KV cache, so that a caller who counts on one gets an error."""


class Body:
    def __init__(self, module: Any, packer: Packer, alignment: Alignment, watch: Watch) -> None:
        self._module, self._packer, self.alignment, self._watch = module, packer, alignment, watch
        self._has_warned = False

    @torch.compiler.disable
    def __call__(
        self, input_ids: Any = None, attention_mask: Any = None, position_ids: Any = None, *others: Any, **named: Any
    ) -> Any:
        module, stock, embeddings = self._module, type(self._module).forward, named.get("inputs_embeds")
        self._watch()
        if embeddings is not None:
            named["inputs_embeds"] = embeddings = in_compute_dtype(embeddings, self.alignment.arithmetic.dtype)
        if self._uses_cache(others, named) or (input_ids is None) == (embeddings is None):
            return stock(module, input_ids, attention_mask, position_ids, *others, **named)
        _refuse_other_attention(module.config, named, position_ids)

        inputs: Any = embeddings if input_ids is None else input_ids
        packing = self._packer(inputs, attention_mask, position_ids)
        bounds = named.get("cu_seq_lens_q")
        if bounds is not None and not {*bounds.tolist()} <= {0, *accumulate(packing.lengths)}:
            raise InvalidRequestError("cu_seq_lens_q starts a sequence where position_ids do not return to 0")
        x = packing.pack(inputs) if input_ids is None else module.embed_tokens(packing.pack(inputs))
        self.alignment.check_pass((x := in_compute_dtype(x, self.alignment.arithmetic.dtype)).dtype)
        overrides = {"inputs_embeds": x, "use_cache": False, "return_dict": True, "packing": packing}
        unread_mask = x.new_empty(1, 1, 0, 0)  # with a 4-D mask given, transformers builds none
        packed = stock(module, None, unread_mask, packing.batch.positions[None], **named | overrides)

        fields: dict[str, Any] = {"last_hidden_state": packing.unpack(packed.last_hidden_state)}
        if packed.hidden_states is not None:
            fields["hidden_states"] = tuple(None if x is None else packing.unpack(x) for x in packed.hidden_states)
        if (router_logits := packed.get("router_logits")) is not None:
            fields["router_logits"] = tuple(packing.unpack(x[None]).flatten(0, 1) for x in router_logits)
        if named.get("use_cache") is None and module.config.use_cache:
            fields[next(field.name for field in dataclasses.fields(packed) if field.name in _CACHE_NAMES)] = NoCache()
        output = type(packed)(**fields)
        return output.to_tuple() if named.get("return_dict", module.config.return_dict) is False else output

    def _uses_cache(self, others: tuple[Any, ...], named: dict[str, Any]) -> bool:
        """Such a call, as `generate` makes, is left to transformers' own attention."""
        caches = [cache for cache in (*others[:1], *map(named.get, _CACHE_NAMES)) if cache is not None]
        if any(isinstance(cache, NoCache) for cache in caches):
            raise InvalidRequestError("an aligned model makes a KV cache only in a call with use_cache=True")
        cached = bool(caches or others or named.get("use_cache"))
        if cached and torch.is_grad_enabled() and not self._has_warned:
            self._has_warned = True
            logging.getLogger("rollout").warning("with a KV cache, an aligned model's logprobs are not the engine's")
        return cached


def _refuse_other_attention(config: Any, named: dict[str, Any], position_ids: torch.Tensor | None) -> None:
    if named.get("output_attentions", config.output_attentions) or named.get("is_causal") is False:
        raise InvalidRequestError("an aligned model has neither output_attentions nor is_causal=False")
    if "tree_kv_index" in named:
        raise InvalidRequestError("an aligned model cannot run the tree of prefixes that AsyncGRPOTrainer packs")
    if named.get("cu_seq_lens_q") is not None and position_ids is None:
        raise InvalidRequestError("an aligned model tells packed sequences apart by position_ids, which are missing")

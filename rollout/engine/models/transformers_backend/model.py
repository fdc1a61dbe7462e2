"""Any other decoder: transformers' own modules on the engine's paged attention."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from ....distributed.tensor_parallel import TPGroup
from ....errors import ConfigError
from ....kernels.attention import attention
from ....kernels.rope import rope_and_cache
from ..base import Batch, Cache, Model
from .meta_model import MetaModel
from .probe import SINKS, AttentionCall, StandIn, padded, probe
from .refusals import UnsupportedError
from .weight_names import unsplit_layout


class TransformersModel(Model):
    def __init__(self, config: Any, dtype: torch.dtype, device: torch.device, tp_group: TPGroup) -> None:
        self._type, self._dtype, self._device, self.tp_group = config.model_type, dtype, device, tp_group
        if tp_group.size > 1:
            raise ConfigError(
                f"tensor_parallel_size={tp_group.size} needs a native family, "
                f"but this {self._type!r} model runs through transformers' modules"
            )
        with self._refusing(), torch.inference_mode(False), torch.no_grad(), torch.autocast("cpu", enabled=False):
            self.dimensions, self._calls = probe(config)
            self._meta_model = MetaModel(config, dtype)
            self._meta_model.fix_rope()
            self.layout = unsplit_layout(self._meta_model, dtype)

    def attach(self, weights: dict[str, torch.Tensor], max_length: int) -> None:
        tied = {alias: weights[name] for alias, name in self.layout.tied.items()}
        self._meta_model.fill(weights | tied, self._device)
        rows = torch.zeros(2, dtype=torch.int64, device=self._device)
        with self._refusing(), _HostWatch(self._device) as watch:
            self._meta_model.logits(self._meta_model.hidden(rows, rows, StandIn()))
        self.capturable = not watch.needs_host

    def forward(self, tokens: torch.Tensor, cache: Cache, batch: Batch, cache_only: bool = False) -> torch.Tensor:
        paged = _Paged(self._calls, self._dtype, cache, batch)
        return self._meta_model.hidden(tokens.long(), batch.positions.clamp(min=0).long(), paged)

    def logits(self, hidden: torch.Tensor, out: torch.Tensor) -> torch.Tensor:
        return out.copy_(self._meta_model.logits(hidden))

    @contextmanager
    def _refusing(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            failure = f"a trial of its modules raised {type(error).__name__}: {error!s:.300}"
            remedy = "check that transformers can run the model with this config"
            cause = error if isinstance(error, UnsupportedError) else UnsupportedError(failure, remedy)
            raise ConfigError(f"model_type {self._type!r} is not supported: {cause}") from error


class _Paged:
    """The attention of one pass."""

    def __init__(self, calls: list[AttentionCall], dtype: torch.dtype, cache: Cache, batch: Batch) -> None:
        self._calls, self._dtype, self._cache, self._batch = iter(calls), dtype, cache, batch

    def mask(self, **settings: Any) -> None:
        return None

    def attend(self, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, mask: Any, **settings: Any) -> Any:
        call = next(self._calls)
        cache, batch = self._cache.layers[call.layer], self._batch.layers[call.layer]
        size, dtype = cache.keys.shape[-1], self._dtype
        if call.stores:
            qkv = torch.cat([padded(x, size).flatten(1) for x in (query, key, value)], dim=1).to(dtype)
            queries = rope_and_cache(qkv, None, cache, batch)
        else:
            queries = padded(query, size)[:, :, 0].to(dtype).contiguous()
        mixed = attention(queries, cache, batch, call.options, sinks=settings.get(SINKS))
        # Unsplit attention leaves idle rows unwritten, and transformers' routers would send them to experts at random.
        if batch.decode and batch.decode.unsplit is not None:
            mixed.masked_fill_(batch.positions[:, None, None] < 0, 0.0)
        return mixed[:, None, :, : value.shape[-1]].to(value.dtype).contiguous()


class _HostWatch(TorchDispatchMode):
    """Notices ops that wait for the device or take values from the host, which a CUDA graph cannot hold."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self._device, self.needs_host = device, False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = func(*args, **(kwargs or {})), func.overloadpacket.__name__
        if name in ("index", "index_put", "index_put_"):
            waits = any(x is not None and (x.dtype == torch.bool or x.device != args[0].device) for x in args[1])
        else:  # the grouped matmul reads its offsets on the host, in most dtypes
            waits = name == "lift_fresh" or "grouped_mm" in name
            waits |= torch.Tag.data_dependent_output in func.tags or torch.Tag.dynamic_output_shape in func.tags
        elsewhere = any(isinstance(x, torch.Tensor) and x.device.type != self._device.type for x in (*args, result))
        self.needs_host |= waits or elsewhere
        return result

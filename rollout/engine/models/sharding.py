"""Where a native model's weights lie on one tensor-parallel rank."""

import itertools

from ...distributed.tensor_parallel import shard_range
from ...kernels.kv_layout import KVSpec
from ...kernels.state_layout import StateSpec
from ...weights.regions import Region
from ...weights.store import Layout, ShardSpec
from .spec import ModelSpec, mlp_unit

_EMBEDDING, _HEAD = "model.embed_tokens.weight", "lm_head.weight"
_NARROWING = ("o_proj.weight", "out_proj.weight", "down_proj.weight", "experts.down_proj")
_QUANTISED = ("qkv", "output", "in_proj", "out_proj", "gate_up", "down")
_Stored = dict[str, list[ShardSpec]]


def layout(spec: ModelSpec, rank: int = 0, size: int = 1, fp8: bool = False) -> Layout:
    """Heads, MLPs and the vocabulary are split. So is each expert, which keeps the ranks' work equal.

    `fp8` quantises the layers' projections, but not those that decide something: routers, and a DeltaNet's gates.
    """
    shards, hidden = _Shards(spec, rank, size), spec.hidden_size
    stored = {
        "embedding": [shards.split(_EMBEDDING, (spec.vocab_size, hidden), 0)],
        "norm": [_whole("model.norm.weight", hidden)],
    }
    if not spec.tied_head:
        stored["head"] = [shards.split(_HEAD, (spec.vocab_size, hidden), 0)]
    # A checkpoint of the model without its head lacks the prefix.
    renames = (*spec.family.renames.items(), ("^", "model."))
    tied = {_HEAD: _EMBEDDING} if spec.tied_head else {}
    return _with_layers(stored, "model", spec, shards, fp8)._replace(tied=tied, renames=renames)


def mtp_layout(spec: ModelSpec, rank: int, size: int, fp8: bool) -> Layout:
    """`spec` has the head's one layer."""
    hidden = spec.hidden_size
    stored = {x: [_whole(f"mtp.{x}.weight", hidden)] for x in ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm")}
    stored["fc"] = [_whole("mtp.fc.weight", hidden, 2 * hidden)]
    return _with_layers(stored, "mtp", spec, _Shards(spec, rank, size), fp8)


def _with_layers(stored: _Stored, prefix: str, spec: ModelSpec, shards: "_Shards", fp8: bool) -> Layout:
    family, hidden = spec.family, spec.hidden_size
    for i, mixer in enumerate(spec.mixers):
        path = f"{prefix}.layers.{i}"
        layer = {norm: [_whole(f"{path}.{norm}.weight", hidden)] for norm in family.norms}
        if isinstance(mixer, KVSpec):
            layer |= shards.attention(f"{path}.self_attn", mixer)
        else:
            layer |= shards.delta_net(f"{path}.linear_attn", mixer, gates_apart=fp8)
        if i in spec.routed:
            layer |= shards.experts(f"{path}.mlp")
        else:
            layer |= shards.mlp(f"{path}.mlp", spec.mlp_size, family.mlp_bias)
        stored |= {f"{i}.{key}": parts for key, parts in layer.items()}
    interleaved = frozenset(key for key in stored if "gate_up" in key)
    in_fp8 = frozenset(key for key in stored if fp8 and key.rpartition(".")[2] in _QUANTISED)
    return Layout(stored, interleaved, {}, in_fp8=in_fp8)


def quantised_weights(spec: ModelSpec) -> set[str]:
    quantised = layout(spec, fp8=True)
    return {part.name for key in quantised.in_fp8 for part in quantised.stored[key]}


def input_splits(spec: ModelSpec, size: int) -> dict[str, tuple[slice, ...]]:
    """For each weight whose results the ranks add up, the inputs that each rank has."""
    splits: dict[str, tuple[slice, ...]] = {}
    for rank in range(size):
        for name, shape, region in itertools.chain(*layout(spec, rank, size).stored.values()):
            if name.endswith(_NARROWING):
                splits[name] = (*splits.get(name, ()), region.within(Region.whole(shape))[-1])
    return splits


def _whole(name: str, *shape: int) -> ShardSpec:
    return ShardSpec(name, shape, Region.whole(shape))


def _tap(part: ShardSpec, tap: int) -> ShardSpec:
    """A convolution's weights are stored tap by tap, so that the kernel reads each as it does a token's channels."""
    return part._replace(region=Region((part.region.offsets[0], 0, tap), (part.region.shape[0], 1, 1)))


class _Shards:
    """One rank's part of each kind of module. Of two matmuls, the first is split by outputs, the second by inputs."""

    def __init__(self, spec: ModelSpec, rank: int, size: int) -> None:
        self._family, self._hidden, self._rank, self._size = spec.family, spec.hidden_size, rank, size

    def split(
        self, name: str, shape: tuple[int, ...], dim: int, unit: int = 1, within: range | None = None
    ) -> ShardSpec:
        span = within or range(shape[dim])
        units = shard_range(len(span) // unit, self._rank, self._size)
        offsets = tuple(span.start + units.start * unit if d == dim else 0 for d in range(len(shape)))
        lengths = tuple(len(units) * unit if d == dim else n for d, n in enumerate(shape))
        return ShardSpec(name, shape, Region(offsets, lengths))

    def attention(self, path: str, mixer: KVSpec) -> _Stored:
        family, dim = self._family, mixer.head_dim
        stored = {f"{x}_norm": [_whole(f"{path}.{x}_norm.weight", dim)] for x in ("qk" if family.head_norm else "")}
        heads = {f"{path}.q_proj": (mixer.heads, dim << family.attention_gate)}
        heads |= {f"{path}.{x}_proj": (mixer.kv_heads, dim) for x in "kv"}
        stored |= self._widening("qkv", heads, family.qkv_bias)
        return stored | self._narrowing("output", f"{path}.o_proj", mixer.heads, dim, family.output_bias)

    def delta_net(self, path: str, mixer: StateSpec, gates_apart: bool) -> _Stored:
        keys, heads, dim = mixer.key_heads * mixer.key_dim, mixer.value_heads, mixer.value_dim

        def qkv(name: str, *rest: int) -> list[ShardSpec]:
            spans = (range(keys), range(keys, 2 * keys), range(2 * keys, mixer.channels))
            parts = zip((mixer.key_dim, mixer.key_dim, dim), spans, strict=True)
            return [self.split(f"{path}.{name}.weight", (mixer.channels, *rest), 0, *part) for part in parts]

        units = {f"{path}.in_proj_{x}": (heads, dim if x == "z" else 1) for x in "zba"}
        parts = qkv("in_proj_qkv", self._hidden) + self._widening("gates", units)["gates"]
        return {
            **({"in_proj": parts[:-2], "gates": parts[-2:]} if gates_apart else {"in_proj": parts}),
            "conv": [_tap(part, tap) for tap in range(mixer.taps) for part in qkv("conv1d", 1, mixer.taps)],
            **{name: [self.split(f"{path}.{name}", (heads,), 0)] for name in ("A_log", "dt_bias")},
            "output_norm": [_whole(f"{path}.norm.weight", dim)],
            **self._narrowing("out_proj", f"{path}.out_proj", heads, dim),
        }

    def mlp(self, path: str, width: int, biased: bool = False) -> _Stored:
        units = (width // mlp_unit(width), mlp_unit(width))
        gate_up = self._widening("gate_up", {f"{path}.{x}_proj": units for x in ("gate", "up")}, biased)
        return gate_up | self._narrowing("down", f"{path}.down_proj", *units, biased)

    def experts(self, path: str) -> _Stored:
        count, width, hidden = self._family.experts, self._family.expert_size, self._hidden
        stored = {
            "router": [_whole(f"{path}.gate.weight", count, hidden)],
            "experts.gate_up": [
                self.split(f"{path}.experts.gate_up_proj", (count, 2 * width, hidden), 1, mlp_unit(width), half)
                for half in (range(width), range(width, 2 * width))
            ],
            "experts.down": [self.split(f"{path}.experts.down_proj", (count, hidden, width), 2, mlp_unit(width))],
        }
        if shared := self._family.shared_expert_size:
            stored["router"].append(_whole(f"{path}.shared_expert_gate.weight", 1, hidden))
            stored |= {f"shared.{key}": parts for key, parts in self.mlp(f"{path}.shared_expert", shared).items()}
        return stored

    def _widening(self, key: str, units: dict[str, tuple[int, int]], biased: bool = False) -> _Stored:
        """Projections as one matmul. Each gives the number and the size of the units that it may be split in."""
        stored = {key: [self.split(f"{x}.weight", (n * unit, self._hidden), 0, unit) for x, (n, unit) in units.items()]}
        if biased:
            stored[f"{key}_bias"] = [self.split(f"{x}.bias", (n * unit,), 0, unit) for x, (n, unit) in units.items()]
        return stored

    def _narrowing(self, key: str, path: str, count: int, unit: int, biased: bool = False) -> _Stored:
        stored = {key: [self.split(f"{path}.weight", (self._hidden, count * unit), 1, unit)]}
        return stored | ({f"{key}_bias": [_whole(f"{path}.bias", self._hidden)]} if biased else {})

"""Where a native model's weights lie on one tensor-parallel rank."""

from ...distributed.tensor_parallel import shard_range
from ...weights.regions import Region
from ...weights.store import Layout, ShardSpec
from .spec import ModelSpec, mlp_unit

_EMBEDDING, _HEAD = "model.embed_tokens.weight", "lm_head.weight"


def layout(spec: ModelSpec, rank: int = 0, size: int = 1) -> Layout:
    """Heads, MLPs and the vocabulary are split. So is each expert, which keeps the ranks' work equal."""

    def whole(name: str, *shape: int) -> ShardSpec:
        return ShardSpec(name, shape, Region.whole(shape))

    def split(name: str, shape: tuple[int, ...], dim: int, unit: int = 1, within: range | None = None) -> ShardSpec:
        span = within or range(shape[dim])
        units = shard_range(len(span) // unit, rank, size)
        offsets = tuple(span.start + units.start * unit if d == dim else 0 for d in range(len(shape)))
        lengths = tuple(len(units) * unit if d == dim else n for d, n in enumerate(shape))
        return ShardSpec(name, shape, Region(offsets, lengths))

    def matmul_pair(keys: tuple[str, str], inner: dict[str, int], outer: str, unit: int, *biased: bool) -> None:
        """The first is split by its outputs, and the second by its inputs."""
        stored[keys[0]] = [split(f"{name}.weight", (n, hidden), 0, unit) for name, n in inner.items()]
        stored[keys[1]] = [split(f"{outer}.weight", (hidden, next(iter(inner.values()))), 1, unit)]
        if biased[0]:
            stored[f"{keys[0]}_bias"] = [split(f"{name}.bias", (n,), 0, unit) for name, n in inner.items()]
        if biased[1]:
            stored[f"{keys[1]}_bias"] = [whole(f"{outer}.bias", hidden)]

    family, hidden, dim = spec.family, spec.hidden_size, spec.head_dim
    stored = {
        "embedding": [split(_EMBEDDING, (spec.vocab_size, hidden), 0)],
        "norm": [whole("model.norm.weight", hidden)],
    }
    if not spec.tied_head:
        stored["head"] = [split(_HEAD, (spec.vocab_size, hidden), 0)]
    for i in range(spec.layers):
        attention, mlp = f"model.layers.{i}.self_attn", f"model.layers.{i}.mlp"
        for norm in family.norms:
            stored[f"{i}.{norm}"] = [whole(f"model.layers.{i}.{norm}.weight", hidden)]
        for x in "qk" if family.head_norm else "":
            stored[f"{i}.{x}_norm"] = [whole(f"{attention}.{x}_norm.weight", dim)]
        qkv = {f"{attention}.{x}_proj": (spec.heads if x == "q" else spec.kv_heads) * dim for x in "qkv"}
        keys = (f"{i}.qkv", f"{i}.output")
        matmul_pair(keys, qkv, f"{attention}.o_proj", dim, family.qkv_bias, family.output_bias)
        keys = (f"{i}.gate_up", f"{i}.down")
        if i in spec.routed:
            count, width, unit = family.experts, family.expert_size, mlp_unit(family.expert_size)
            stored[f"{i}.router"] = [whole(f"{mlp}.gate.weight", count, hidden)]
            stored[keys[0]] = [
                split(f"{mlp}.experts.gate_up_proj", (count, 2 * width, hidden), 1, unit, half)
                for half in (range(width), range(width, 2 * width))
            ]
            stored[keys[1]] = [split(f"{mlp}.experts.down_proj", (count, hidden, width), 2, unit)]
        else:
            gate_up, unit = {f"{mlp}.{x}_proj": spec.mlp_size for x in ("gate", "up")}, mlp_unit(spec.mlp_size)
            matmul_pair(keys, gate_up, f"{mlp}.down_proj", unit, family.mlp_bias, family.mlp_bias)
    interleaved = frozenset(key for key in stored if "gate_up" in key)
    tied = {_HEAD: _EMBEDDING} if spec.tied_head else {}
    # A checkpoint of the model without its head lacks the prefix.
    return Layout(stored, interleaved, tied, renames=(*family.renames.items(), ("^", "model.")))

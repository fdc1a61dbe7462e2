"""One spelling for the settings of rotary position embeddings."""

import math
from typing import Any

_OLD_SPELLINGS = ("rope_theta", "rope_scaling", "partial_rotary_factor", "original_max_position_embeddings")
_ORIGINAL = "original_max_position_embeddings"


def with_standard_rope(values: dict[str, Any]) -> dict[str, Any]:
    """A config's fields, with all that RoPE reads in `rope_parameters`: defaults filled in, and nothing unused."""
    if not (rope := values.get("rope_parameters")):
        return values
    if any(isinstance(each, dict) for each in rope.values()):  # one for each type of layer
        rope = {kind: _standard(each, values) if isinstance(each, dict) else each for kind, each in rope.items()}
    else:
        rope = _standard(rope, values)
    return {name: value for name, value in values.items() if name not in _OLD_SPELLINGS} | {"rope_parameters": rope}


def _standard(given: dict[str, Any], values: dict[str, Any]) -> dict[str, Any]:
    kind, length = given.get("rope_type") or given.get("type") or "default", values.get("max_position_embeddings")
    kind = "default" if kind == "linear" and given.get("factor") == 1 else kind
    rope: dict[str, Any] = {"rope_type": kind, "rope_theta": values.get("rope_theta")}
    rope["partial_rotary_factor"] = values.get("partial_rotary_factor") or 1.0
    rope |= {k: v for k, v in given.items() if v is not None and k not in ("type", "rope_type", "finetuned")}

    if kind in ("llama3", "yarn", "longrope"):
        rope[_ORIGINAL] = values.get(_ORIGINAL) or rope.get(_ORIGINAL) or length
        if "factor" not in rope and length:
            rope["factor"] = length / rope[_ORIGINAL]
    elif kind in ("default", "linear", "dynamic") and "llama_4_scaling_beta" not in rope:
        rope.pop(_ORIGINAL, None)
    if kind == "default":
        rope.pop("factor", None)
    elif kind == "dynamic":
        rope["max_position_embeddings"] = length
    elif kind == "yarn":
        rope |= {"beta_fast": rope.get("beta_fast") or 32, "beta_slow": rope.get("beta_slow") or 1}
        rope["truncate"] = bool(given.get("truncate", True))
        if not (rope.get("mscale") and rope.get("mscale_all_dim")):
            rope.setdefault("attention_factor", 1 + 0.1 * math.log(max(rope.get("factor", 1), 1)))
    return rope

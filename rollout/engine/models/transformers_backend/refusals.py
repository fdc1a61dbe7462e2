"""What a config alone shows to be beyond transformers' modules on paged attention."""

import re
from typing import Any

from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, MODEL_FOR_MULTIMODAL_LM_MAPPING

from ..family import NEEDS_REMOTE_CODE, find_family

_ELSEWHERE = "generate with transformers or another engine, or choose a model that docs/models.md lists"
_RECURRENT = "recurrent layers{}, and the engine keeps their state only for its native families"
_UNDECLARED_RECURRENT = ("rwkv", "xlstm", "recurrent_gemma")
"""Their configs may have no `layer_types`."""
_ORDINARY_LAYERS = {"attention", "full_attention", "sliding_attention", "mlp", "moe"}
_OTHER_LAYERS = {
    "linear|mamba|recurrent|conv|hybrid": _RECURRENT,
    "chunked": "chunked attention{}, and the engine has only full attention and sliding windows",
    "sparse|indexed|compressed": "sparse attention{}, and the engine has only full attention and sliding windows",
    "": "layers of a kind that the engine does not know{}",
}


class UnsupportedError(Exception):
    """Says why a model cannot run, and becomes a `ConfigError`."""

    def __init__(self, cause: str, remedy: str | None = _ELSEWHERE) -> None:
        super().__init__(f"{cause}; {remedy}" if remedy else cause)


def model_class(config: Any) -> Any:
    """The class that a trainer would build."""
    if config.is_encoder_decoder:
        raise UnsupportedError("it is an encoder-decoder, and the engine runs only decoders")
    is_wrapper = getattr(config, "text_config", None) and type(config) in MODEL_FOR_MULTIMODAL_LM_MAPPING
    classes = MODEL_FOR_MULTIMODAL_LM_MAPPING if is_wrapper else MODEL_FOR_CAUSAL_LM_MAPPING
    if type(config) not in classes:
        if getattr(config, "auto_map", None):
            raise UnsupportedError(NEEDS_REMOTE_CODE, None)
        if "thinker_config" in config.sub_configs:
            raise UnsupportedError("it joins several models, one of which speaks", "save its `thinker`, and load that")
        raise UnsupportedError("transformers has no causal language model of that type")
    kind, text = classes[type(config)], config.text_config if is_wrapper else config
    if any(name.startswith(("text", "vision", "image", "audio")) for name in text.sub_configs):
        raise UnsupportedError("its layers for images or audio are part of the text model, and not beside it")
    if getattr(text, "add_cross_attention", False) or getattr(text, "cross_attention_layers", None):
        raise UnsupportedError("it has cross-attention")
    if layers := _unusual_layers(text):
        is_native = find_family(text.model_type) is not None
        raise UnsupportedError(f"it has {layers}", "leave out family='transformers'" if is_native else _ELSEWHERE)
    return kind


def _unusual_layers(config: Any) -> str | None:
    """Found without building the model, since building some recurrent ones downloads and imports a kernel."""
    if not (layer_types := getattr(config, "layer_types", None)):
        return _RECURRENT.format("") if config.model_type in _UNDECLARED_RECURRENT else None
    for pattern, description in _OTHER_LAYERS.items():
        if found := sorted({each for each in set(layer_types) - _ORDINARY_LAYERS if re.search(pattern, each)}):
            return description.format(f" ({', '.join(found)})")
    return None

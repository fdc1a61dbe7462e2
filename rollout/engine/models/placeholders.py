"""The tokens that stand for an image, a video or audio in the prompts of a multimodal model."""

from typing import Any

_FIELDS = [f"{kind}_token_{word}" for kind in ("image", "video", "audio") for word in ("id", "index")]


def placeholder_ids(config: Any) -> list[int]:
    ids = (getattr(config, name, None) for name in _FIELDS)
    return sorted({each for each in ids if isinstance(each, int) and 0 <= each < config.get_text_config().vocab_size})

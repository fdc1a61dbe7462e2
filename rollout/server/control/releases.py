"""What depends on the trainer's release of vLLM, which no request names."""

import re
from typing import Any

from ...errors import ConfigError, InvalidRequestError
from ...weight_sync.broadcasts import PackedLayout

_NEWEST = (0, 36)
NEWEST = "{}.{}.0".format(*_NEWEST)
"""The last release whose protocol has been read."""
_PACKED_AT_INIT, _ALIGNED = (0, 28), (0, 35)
"""Since the first, `packed` is in `init_info` and not in `update_info`. Since the second, the layout is `aligned`."""
_OPTION = "--trainer-vllm-version (or the option trainer_vllm_version)"


def parse_release(version: Any) -> tuple[int, int]:
    """A later release than `NEWEST` is refused, since a wrong layout would arrive as weights that look sound."""
    if not (isinstance(version, str) and (found := re.fullmatch(r"v?(\d{1,4})\.(\d{1,4})(\.[\w.+]+)?", version))):
        raise ConfigError(f"trainer_vllm_version must be a string such as '0.29.0', but is {version!r:.80}")
    if (release := (int(found[1]), int(found[2]))) > _NEWEST:
        raise ConfigError(
            f"trainer_vllm_version is {version!r:.80}, but only the packed layouts up to vLLM {NEWEST} are known; "
            f"send the weights unpacked, or name {NEWEST} if you know that the layout has not changed since"
        )
    return release


def packed_layout(version: str | None, at_init: bool) -> PackedLayout:
    """`at_init` says where the trainer has put `packed`. That can show the operator's `version` to be wrong."""
    if version is None:
        raise InvalidRequestError(
            "vLLM has two packed layouts, which cannot be told apart; "
            f"start the server with the trainer's release of vLLM as {_OPTION}, or send the weights unpacked"
        )
    release = parse_release(version)
    if release < _PACKED_AT_INIT if at_init else release >= _ALIGNED:
        place, since = ("init_info", "since") if at_init else ("update_info", "before")
        raise InvalidRequestError(
            f"the trainer has put packed in {place}, as vLLM does {since} 0.28, but {_OPTION} is {version}"
        )
    return "aligned" if release >= _ALIGNED else "concatenated"

"""The server's options that concern the control routes."""

import os
from dataclasses import dataclass

from ...common import validate
from ...engine.client.engine_client import TIMEOUT
from ...errors import ConfigError
from .releases import parse_release


@dataclass(frozen=True, kw_only=True)
class ControlOptions:
    """docs/server-control.md gives each option's meaning."""

    control: bool = False
    control_timeout: float = TIMEOUT
    trainer_vllm_version: str | None = None
    checkpoint_root: str | os.PathLike | None = None

    def __post_init__(self) -> None:
        validate.boolean(ConfigError, "control", self.control)
        validate.seconds(ConfigError, "control_timeout", self.control_timeout)
        if self.trainer_vllm_version is not None:
            parse_release(self.trainer_vllm_version)
        root = self.checkpoint_root
        if root is not None and not (isinstance(root, str | os.PathLike) and os.path.isdir(os.path.expanduser(root))):
            raise ConfigError(f"checkpoint_root must be a folder that exists, but is {root!r:.200}")
        for name in ("trainer_vllm_version", "checkpoint_root"):
            if getattr(self, name) is not None and not self.control:
                raise ConfigError(f"{name} is for the control routes, which need control=True")

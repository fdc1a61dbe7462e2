"""The options that `serve` and `create_app` share."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Self

from ..common import validate
from ..engine.limits import MAX_QUEUED_SAMPLES
from ..errors import ConfigError
from .control.options import ControlOptions

_REASONING_PARSERS = ("deepseek_r1", "qwen3")
"""vLLM's names for reasoning between <think> and </think>."""
_HINTS = {"served_model_name": "it is called 'model_name' here"}


@dataclass(frozen=True, kw_only=True)
class ServerOptions(ControlOptions):
    """docs/server.md gives each option's meaning."""

    api_key: str | None = field(default=None, repr=False)
    model_name: str | None = None
    trusted_network: bool = False
    max_body_bytes: int = 32 << 20
    max_queued_samples: int = 1 << 16
    response_template: str | Mapping[str, Any] | None = "auto"
    reasoning_parser: str | None = None
    return_sampling_mask: bool = False
    enable_return_routed_experts: bool = False
    routed_experts_format: str = "vllm"

    @classmethod
    def parse(cls, given: Mapping[str, Any]) -> Self:
        validate.known(ConfigError, "server option", given, cls.__dataclass_fields__, _HINTS)
        return cls(**given)

    def __post_init__(self) -> None:
        super().__post_init__()
        key, name = self.api_key, self.model_name
        if key is not None and not (isinstance(key, str) and key and all("!" <= letter <= "~" for letter in key)):
            raise ConfigError("api_key must be None, or a non-empty string of printable ASCII with no spaces")
        if name is not None and not (isinstance(name, str) and name):
            raise ConfigError(f"model_name must be a non-empty string, but is {name!r:.80}")
        for flag in ("trusted_network", "return_sampling_mask", "enable_return_routed_experts"):
            validate.boolean(ConfigError, flag, getattr(self, flag))
        validate.known(ConfigError, "routed_experts_format", [self.routed_experts_format], ["vllm", "verifiers"])
        if self.reasoning_parser is not None:
            validate.known(ConfigError, "reasoning_parser", [self.reasoning_parser], _REASONING_PARSERS)
            if isinstance(self.response_template, Mapping):
                raise ConfigError(
                    "a response_template that is a dict says how reasoning is read; omit reasoning_parser"
                )
        validate.integer(ConfigError, "max_body_bytes", self.max_body_bytes, 1, 2**40)
        validate.integer(ConfigError, "max_queued_samples", self.max_queued_samples, 1, MAX_QUEUED_SAMPLES)

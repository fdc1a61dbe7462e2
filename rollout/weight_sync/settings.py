"""The fields of a model's config that decide its forward pass."""

from typing import Any

Settings = dict[str, Any]


def forward_settings(config: Any) -> Settings:
    return config.to_dict()

"""Reads the weights of an update from a folder that a client names, inside the root that the operator has named."""

import os
from pathlib import Path
from typing import Any

import torch

from ...common.failures import BadWeightError
from ...engine.loading.checkpoint import ADAPTER_FILES, Checkpoint
from ...engine.loading.config import load_config
from ...engine.loading.formats.auto import read_widened
from ...engine.loading.formats.entries import reading
from ...engine.loading.formats.search import find_weights
from ...engine.protocol import ModelInfo
from ...weights.settings import first_difference, forward_settings
from ..errors import ApiError


def confined_folder(root: Path, given: str) -> Path:
    """`root` has no links in it. The error for a path outside it does not tell whether that exists."""
    try:
        folder = Path(os.path.realpath(root / given))
    except ValueError as error:
        raise ApiError(400, f"model_path is no path: {error}", param="model_path") from None
    if not folder.is_relative_to(root):
        raise ApiError(403, f"model_path {given!r:.200} lies outside the checkpoint root", param="model_path")
    if not os.path.isdir(folder):
        raise ApiError(400, f"the checkpoint root has no folder {given!r:.200}", param="model_path")
    _require_links_inside(root, folder)
    return folder


def read_update(folder: Path, model: ModelInfo) -> list[tuple[str, Any]]:
    """A list, so that all of it is checked before any weight is written. The usual formats are only mapped."""
    home = Checkpoint(str(folder))
    if (name := find_weights(home)) in ADAPTER_FILES:  # it names its base, which may be anywhere
        raise BadWeightError("the folder holds a PEFT adapter; merge it into its base model, and save that")
    if home.file("config.json"):
        settings = forward_settings(load_config(home, None))
        if difference := first_difference(settings, model.settings):
            raise BadWeightError("the checkpoint has {}={!r}, but the engine has {!r}".format(*difference))
    weights = []
    for entry in read_widened(home, name, torch.device("cpu"), model.manifest.dtype):
        with reading(entry.path):
            if model.manifest.locate(entry.name):
                weights.append((entry.name, entry.value()))
    return weights


def _require_links_inside(root: Path, folder: Path) -> None:
    unvisited, seen = [folder], {folder}
    while unvisited:
        for entry in unvisited.pop().iterdir():
            if not (target := Path(os.path.realpath(entry))).is_relative_to(root):
                message = f"{str(entry.relative_to(root))!r} is a link that leads out of the checkpoint root"
                raise ApiError(403, message, param="model_path")
            if target.is_dir() and target not in seen:
                seen.add(target)
                unvisited.append(target)

"""What the tests of loaders share."""

from pathlib import Path

import torch

from rollout import Engine

from ...models import fixed, random_prompts

NORM, DOWN = "model.norm.weight", "model.layers.1.mlp.down_proj.weight"
POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:" + "0" * 64 + "\nsize 123456\n"
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def generate(folder, device=DEVICE, **options):
    sizes = {"max_num_seqs": 2, "max_model_len": 64, "kv_cache_bytes": 1 << 24}
    with Engine(folder, device=device, dtype="float32", **sizes, **options) as engine:
        return engine.generate(random_prompts(20), fixed(6))


class Payload:
    """Creates a file when it is unpickled freely."""

    def __init__(self, marker):
        self.marker = marker

    def __reduce__(self):
        return Path.touch, (self.marker,)


def cut_short(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])

import shutil

import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import save_file

from ...models import tiny_model
from .policies import assert_serves, policy, weights_of
from .trainers import Refused, call


@pytest.fixture
def root(tmp_path):
    policy(1).save_pretrained(tmp_path / "root/step-1", max_shard_size="200KB")
    return tmp_path / "root"


@pytest.fixture
def update(serving, root):
    url = serving(checkpoint_root=root)
    return lambda path, **more: call(url, "/update_weights_from_disk", {"model_path": str(path), **more})


def test_a_folder_in_the_root_becomes_the_weights(engine, root, update):
    assert update("step-1")["weight_version"] == 1
    assert_serves(engine, 1, version=1)
    policy(2).save_pretrained(root / "step-2")
    (root / "latest").symlink_to("step-2")
    assert update(root / "latest", weight_version="40")["weight_version"] == 40
    assert_serves(engine, 2, version=40)


def test_nothing_outside_the_root_is_read(engine, root, update, url):
    outside = shutil.copytree(root / "step-1", root.with_name("root-2"))
    (root / "link").symlink_to(outside)
    (root / "links").mkdir()
    for file in outside.iterdir():
        (root / "links" / file.name).symlink_to(file)
    for path in (outside, "../root-2", "../absent", "link", "links"):
        with pytest.raises(Refused, match="403 .*the checkpoint root"):
            update(path)
    with pytest.raises(Refused, match="403 .*--checkpoint-root"):
        call(url, "/update_weights_from_disk", {"model_path": str(root / "step-1")})

    index = root / "step-1/model.safetensors.index.json"
    index.write_text(index.read_text().replace('"model-0', '"../../root-2/model-0'))
    get_peft_model(tiny_model(), LoraConfig(target_modules=["q_proj"])).save_pretrained(root / "adapter")
    for path, message in (("step-1", "no path inside"), ("adapter", "PEFT adapter")):
        with pytest.raises(Refused, match=f"400 .*{message}"):
            update(path)
    assert engine.weight_version == 0


def test_a_bad_checkpoint_leaves_the_old_weights(engine, root, update):
    tiny_model(seed=1, rms_norm_eps=0.1).save_pretrained(root / "other")
    max(root.glob("step-1/*.safetensors")).write_bytes(b"cut short")
    lacking = weights_of(1)
    del lacking["model.norm.weight"]
    for name, weights in {"lacking": lacking, "nan": lacking | {"model.norm.weight": torch.zeros(96) / 0}}.items():
        (root / name).mkdir()
        save_file(weights, root / name / "model.safetensors")
    messages = {
        "other": "has rms_norm_eps=0.1",
        "step-1": "cut short",
        "lacking": "missing model.norm.weight",
        "nan": "not finite",
        "absent": "no folder",
        "x" * 3000: "no folder",
        "a\0b": "no path",
        ".": "found no weights",
    }
    for path, message in messages.items():
        with pytest.raises(Refused, match=f"400 .*{message}"):
            update(path)
    assert_serves(engine, 0, version=0)

"""Runs the README's snippet in an environment, and checks what it did."""

import json
import shutil
from pathlib import Path

from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from ..manual.pages import code_of
from ..models import VOCAB, tiny_model


def save_tiny_qwen3(folder):
    """Its short context clips the snippet's `max_tokens`."""
    tiny_model("qwen3", max_position_embeddings=24).save_pretrained(folder)
    words = Tokenizer(models.WordLevel({f"w{index}": index for index in range(VOCAB)}, unk_token="w0"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    PreTrainedTokenizerFast(tokenizer_object=words, chat_template="{{ messages[0].content }}").save_pretrained(folder)


def assert_the_snippet_trains(environment, tmp_path):
    (snippet,) = code_of("README")
    (tmp_path / "snippet.py").write_text(snippet)
    shutil.copy(Path(__file__).with_name("reader.py"), tmp_path)
    save_tiny_qwen3(tmp_path / "Qwen" / "Qwen3-8B")
    gpus = ",".join(f"GPU-{index}" for index in range(8))
    environment.run("python", "reader.py", cwd=tmp_path, ROLLOUT_FAKE_GPUS=gpus, CUDA_VISIBLE_DEVICES="")

    steps = json.loads((tmp_path / "steps.json").read_text())
    assert [(step["samples"], step["versions"]) for step in steps] == [(16, [0]), (16, [1]), (16, [2])]
    assert max(step["gap to the trainer"] for step in steps) <= 1e-4
    assert min(step["gap to the checkpoint"] for step in steps[1:]) > 0.1

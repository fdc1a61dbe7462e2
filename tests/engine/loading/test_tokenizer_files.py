"""A malformed tokenizer file is named, and none runs code unasked."""

import base64
import json
import shutil

import pytest
from tokenizers import ByteLevelBPETokenizer
from transformers import MistralConfig

from rollout import ConfigError, Engine

from .checkpoints import POINTER

DEEP = '{"x": ' + "[" * 100_000 + "]" * 100_000 + "}"
SETTINGS = {"tokenizer_class": "GPT2Tokenizer", "eos_token": "<eos>"}
JSON_FILES = ["tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "vocab.json"]


@pytest.fixture
def home(folder, tmp_path):
    """Has a tokenizer as `vocab.json` and `merges.txt`, and the same as `whole.json`."""
    shutil.copy(folder / "config.json", tmp_path)
    tokenizer = ByteLevelBPETokenizer()
    words = [a + b + c for a in "abcdefgh" for b in "abcdefgh" for c in "abcdefgh"]
    tokenizer.train_from_iterator(words, 600, 1, show_progress=False, special_tokens=["<eos>"])
    tokenizer.save_model(str(tmp_path))
    tokenizer.save(str(tmp_path / "whole.json"))
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(SETTINGS))
    return tmp_path


def start(home, **options):
    with Engine(home, device="cpu", loader="empty", max_model_len=8, **options) as engine:
        return engine.tokenizer


def assert_named(home, name):
    with pytest.raises(ConfigError, match=f"/{name} .*(download it again|git lfs pull)"):
        start(home)


def test_sound_files_load(home):
    (home / "special_tokens_map.json").write_text(json.dumps({"pad_token": {"content": "<pad>"}, "unk_token": None}))
    (home / "added_tokens.json").write_text(json.dumps({"<pad>": 600}))
    (home / "chat_template.jinja").write_text("{% for m in messages %}{% generation %}a{% endgeneration %}{% endfor %}")
    expected = start(home).encode("abc<pad>")
    (home / "whole.json").rename(home / "tokenizer.json")
    (home / "tokenizer.model").write_text(POINTER)
    assert start(home).encode("abc<pad>") == expected and expected[-1] == 600


@pytest.mark.parametrize("name", JSON_FILES)
def test_a_file_that_is_no_json_object_is_named(home, name):
    for content in (b"", b'{"a": ', b"[1]", b"null", b"\xff\x00\x80", DEEP.encode(), POINTER.encode()):
        (home / name).write_bytes(content)
        assert_named(home, name)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("tokenizer.json", {}),
        ("tokenizer.json", {"added_tokens": [], "model": {"type": "BPE"}}),
        ("tokenizer.json", {"added_tokens": [], "model": {"type": "BPE", "vocab": {}, "merges": []}}),
        ("tokenizer_config.json", SETTINGS | {"eos_token": 2}),
        ("tokenizer_config.json", SETTINGS | {"model_max_length": "long"}),
        ("tokenizer_config.json", SETTINGS | {"added_tokens_decoder": []}),
        ("tokenizer_config.json", SETTINGS | {"chat_template": "{% if"}),
        ("tokenizer_config.json", SETTINGS | {"chat_template": [1]}),
        ("tokenizer_config.json", {"tokenizer_class": 3}),
        ("special_tokens_map.json", {"eos_token": ["<eos>"]}),
        ("special_tokens_map.json", {"additional_special_tokens": "<a>"}),
        ("added_tokens.json", {"<a>": "600"}),
        ("vocab.json", {}),
        ("vocab.json", {"a": [1]}),
        ("merges.txt", b"a b\nabc\n"),
        ("merges.txt", b"\xff\xfe"),
        ("merges.txt", POINTER.encode()),
        ("chat_template.jinja", b"{% for x in %}"),
        ("chat_template.jinja", b"\xff\xfe"),
        ("additional_chat_templates/tools.jinja", b"{{"),
        ("special_tokens_map.json", "{}".encode("utf-16")),
    ],
)
def test_a_file_of_the_wrong_shape_is_named(home, name, content):
    (home / name).parent.mkdir(exist_ok=True)
    (home / name).write_bytes(content if isinstance(content, bytes) else json.dumps(content).encode())
    assert_named(home, name)


@pytest.mark.parametrize("merges", [None, "", "zz yy\n"])
def test_merges_that_do_not_suit_the_vocabulary_are_named(home, merges):
    (home / "merges.txt").unlink()
    if merges is not None:
        (home / "merges.txt").write_text(merges)
    with pytest.raises(ConfigError, match="vocab.json.* merges.txt.*download it again"):
        start(home)


def test_a_link_that_was_copied_without_its_target_is_named(home):
    (home / "tokenizer.json").symlink_to("../../blobs/absent")
    assert_named(home, "tokenizer.json")


def test_a_broken_sentencepiece_model_is_named(home):
    (home / "vocab.json").unlink()
    (home / "tokenizer.model").write_bytes(b"\x00not a model")
    with pytest.raises(ConfigError, match="from tokenizer.model"):
        start(home)


def test_a_tokenizer_s_code_runs_only_when_it_is_trusted(home, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(home / "modules"))
    monkeypatch.syspath_prepend(home)  # so that transformers' addition to the path is undone
    monkeypatch.setattr("builtins.input", lambda prompt: "y")
    code = f"open({str(home / 'ran')!r}, 'w')\nfrom transformers import GPT2Tokenizer\nclass Own(GPT2Tokenizer): pass\n"
    (home / "own.py").write_text(code)
    config = {"model_type": "own", "auto_map": {"AutoConfig": "own.Own"}}
    known = json.loads((home / "config.json").read_text())
    (home / "config.json").write_text(json.dumps(config))
    for kind in ("AutoConfig", "AutoModelFast", "RagTokenizer"):
        (home / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": kind}))
        with pytest.raises(ConfigError, match="tokenizer_config.json.*tokenizer_class is .* no tokenizer"):
            start(home, config=known)
    (home / "config.json").unlink()
    settings = {"tokenizer_class": "Own", "auto_map": {"AutoTokenizer": ["own.Own", None]}}
    (home / "tokenizer_config.json").write_text(json.dumps(settings))
    with pytest.raises(ConfigError, match="trust_remote_code=True"):
        start(home, config=known)
    assert not (home / "ran").exists()
    assert type(start(home, config=known, trust_remote_code=True)).__name__ == "Own"


def test_mistral_s_tekken_file_is_a_vocabulary(home):
    for name in ("vocab.json", "merges.txt", "tokenizer_config.json"):
        (home / name).unlink()
    MistralConfig(vocab_size=320, hidden_size=64, intermediate_size=8, num_hidden_layers=1).save_pretrained(home)
    sizes = {"num_vocab_tokens": 256, "default_vocab_size": 259, "default_num_special_tokens": 3}
    tekken = {
        "config": {"pattern": r"\S+|\s+", "version": "v7"} | sizes,
        "vocab": [{"rank": i, "token_bytes": base64.b64encode(bytes([i])).decode()} for i in range(256)],
        "special_tokens": [{"rank": i, "token_str": text} for i, text in enumerate(["<unk>", "<s>", "</s>"])],
    }
    (home / "tekken.json").write_text(json.dumps(tekken))
    assert start(home).encode("hi", add_special_tokens=False) == [3 + byte for byte in b"hi"]


def test_a_processor_s_chat_template_serves_a_tokenizer_that_has_none(home):
    (home / "chat_template.json").write_text(json.dumps({"chat_template": "{{ messages[0].content }}!"}))
    assert start(home).apply_chat_template([{"role": "user", "content": "a"}], tokenize=False) == "a!"
    (home / "chat_template.json").write_text(json.dumps({"chat_template": "{{"}))
    assert_named(home, "chat_template.json")
    (home / "chat_template.jinja").write_text("own")
    assert start(home).chat_template == "own"

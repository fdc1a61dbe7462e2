"""A real `GRPOTrainer` on a tiny model, and a record of what its engine did."""

import json
from typing import NamedTuple

import datasets
import huggingface_hub.constants
import trl
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from rollout import Engine, RolloutPool

from ..models import EOS, oracle_errors, tiny_model

huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY = True

OPTIONS = {"loader": "empty", "max_num_seqs": 16, "kv_cache_bytes": 1 << 24}
"""With no weights of its own, an engine can serve only what the trainer sent."""
SETTINGS = {
    "use_cpu": True,
    "bf16": False,
    "per_device_train_batch_size": 8,
    "max_completion_length": 8,
    "learning_rate": 3e-3,
    "lr_scheduler_type": "constant",
    "max_steps": 2,
    "logging_steps": 1,
    "save_strategy": "no",
    "report_to": "none",
    "disable_tqdm": True,
}
CALL = f"<call>{json.dumps({'name': 'add', 'arguments': {'a': 3, 'b': 4}})}</call>"
"""One token, so that a random model can call a tool."""
TOKENS = ["<pad>", "?", "<eos>", CALL, *"0123456789 +=:abcdefghijklmnopqrstuvwxyz"]
TEMPLATE = (
    "{{ greeting }}{% for message in messages %}{{ message.role[0] }}:{{ message.content }}"
    "{% for call in message.tool_calls or [] %}<call>{{ call.function | tojson }}</call>{% endfor %}<eos>"
    "{% endfor %}{% if add_generation_prompt %}a:{% endif %}"
)
PARTS_TEMPLATE = (
    "{% for message in messages %}{% if message.content is string %}{{ message.content }}"
    "{% else %}{% for part in message.content %}{{ part.text }}{% endfor %}{% endif %}{% endfor %}"
)
CALLS = {"open": "<call>", "close": "</call>", "repeats": True, "content": "json"}
RESPONSE = {
    "defaults": {"role": "assistant"},
    "start_anchor": "a:",
    "fields": {
        "tool_calls": CALLS | {"transform": {"type": "function", "function": "{content}"}},
        "content": {"close": "<eos>", "content": "text"},
    },
}
PLAIN = [f"{i}+{i * i}=" for i in range(8)]
CHATS = [[{"role": "user", "content": text}] for text in PLAIN]


def add(a: int, b: int) -> int:
    """Adds two numbers.

    Args:
        a: The first.
        b: The second.
    """
    return a + b


TOOL_USE = {
    "extras": {"tools": [add]},
    "generation_kwargs": {"logit_bias": {TOKENS.index(CALL): 1.0}},
    "max_completion_length": 32,
}


def picture(a: int, b: int) -> list:
    """Draws a sum.

    Args:
        a: The first.
        b: The second.
    """
    return [{"type": "image", "image": 1}]


picture.__name__ = "add"
PICTURES = {
    "extras": {"tools": [picture]},
    "generation_kwargs": {"logit_bias": {TOKENS.index(CALL): 100.0}, "max_tokens": 1},
    "max_completion_length": 56,
}


def tiny_tokenizer(tokens=TOKENS):
    characters = Tokenizer(models.WordLevel({token: i for i, token in enumerate(tokens)}, unk_token="?"))
    characters.pre_tokenizer, characters.decoder = pre_tokenizers.Split(Regex("."), "isolated"), decoders.Fuse()
    return PreTrainedTokenizerFast(
        tokenizer_object=characters, eos_token=tokens[EOS], pad_token="<pad>", chat_template=TEMPLATE
    )


def policy(seed=0):
    return tiny_model("llama", seed, vocab_size=len(TOKENS))


def save_policy(folder):
    policy().save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    return folder


class Recording:
    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **OPTIONS | options)
        self.turns = []

    def generate(self, *arguments, **named):
        self.turns.append(super().generate(*arguments, **named))
        return self.turns[-1]


class RecordingEngine(Recording, Engine):
    pass


class RecordingPool(Recording, RolloutPool):
    pass


class Batch(NamedTuple):
    """What the reward function got, beside the engine's outputs for each turn and its state just after."""

    step: int
    training: bool
    ids: list
    completions: list
    turns: list
    stats: dict
    error: float | None
    """The engine's largest error in a logprob, against the weights that the trainer had at that moment."""

    @property
    def samples(self):
        return [output.outputs[0] for output in self.turns[0]]


def new_trainer(
    engine, output_dir, prompts=PLAIN, *, kind=trl.GRPOTrainer, model=None, oracle=True, extras=(), **config
):
    """It is not attached yet. Its `batches` grow as it runs, and one step moves its logprobs by far more than 1e-4."""

    def reward(completions, completion_ids, **_):
        turns, engine.turns = engine.turns, []
        error = max(oracle_errors(trainer.model, turn).max().item() for turn in turns) if oracle and turns else None
        step, training = trainer.state.global_step, trainer.model.training
        trainer.batches.append(Batch(step, training, completion_ids, completions, turns, engine.stats(), error))
        return [float(sum(ids) % 7) for ids in completion_ids]

    defaults = SETTINGS | {"per_device_eval_batch_size": 8, "num_generations": 4}
    extras = {"processing_class": tiny_tokenizer()} | dict(extras)
    if "tools" in extras or "environment_factory" in extras:
        extras["processing_class"].response_template = RESPONSE
    trainer = kind(
        model=policy() if model is None else model,
        reward_funcs=reward,
        args=trl.GRPOConfig(str(output_dir), **defaults | config),
        train_dataset=datasets.Dataset.from_dict({"prompt": prompts}),
        eval_dataset=datasets.Dataset.from_dict({"prompt": prompts[:4]}),
        **extras,
    )
    trainer.batches = []
    return trainer


def gaps(trainer):
    """For each step, TRL's own measure of how far the sampler's logprobs were from the trainer's."""
    key = "sampling/sampling_logp_difference/max"
    return [entry[key] for entry in trainer.state.log_history if key in entry]


def assert_on_policy(batches):
    assert batches
    for batch in batches:
        assert batch.error <= 1e-4
        assert {version for sample in batch.samples for version in sample.weight_versions} == {batch.step}
        first = [sample.token_ids for sample in batch.samples]
        assert first == (
            batch.ids if len(batch.turns) == 1 else [a[: len(b)] for a, b in zip(batch.ids, first, strict=True)]
        )

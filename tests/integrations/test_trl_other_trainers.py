"""Every trainer but `GRPOTrainer` that generates through TRL's vLLM backend."""

import importlib
import re
import tempfile

import datasets
import peft
import pytest
import transformers

from rollout import ConfigError
from rollout.integrations.trl import attach
from rollout.integrations.trl.trainers import BATCH_METHODS

from ..byte_tokenizer import byte_tokenizer
from ..marks import slow_except
from ..models import EOS, oracle_errors, oracle_logits, tiny_model
from ..multimodal import tiny_wrapper
from .trl_runs import (
    CHATS,
    PARTS_TEMPLATE,
    RESPONSE,
    SETTINGS,
    TEMPLATE,
    TOOL_USE,
    RecordingEngine,
    policy,
    tiny_tokenizer,
)

pytestmark = pytest.mark.filterwarnings("ignore:You are importing from 'trl.experimental'")
PROMPTS = {"prompt": CHATS}
WITH_HINTS = PROMPTS | {"privileged_context": ["add"] * len(CHATS)}
DIALOGUES = {"messages": [[*chat, {"role": "assistant", "content": "7"}] for chat in CHATS]}
KINDS = {
    "RLOO": ("trl", PROMPTS, {"num_generations": 4}),
    "Distillation": ("trl", PROMPTS, {}),
    "GMPO": ("trl.experimental.gmpo", PROMPTS, {"num_generations": 4}),
    "SDFT": ("trl.experimental.sdft", WITH_HINTS, {"num_generations": 4}),
    "SDPO": ("trl.experimental.sdpo", WITH_HINTS, {"num_generations": 4, "success_reward_threshold": 1.0}),
    "GOLD": ("trl.experimental.gold", DIALOGUES, {"lmbda": 1.0, "max_length": 48}),
    "IWOPD": ("trl.experimental.iw_opd", DIALOGUES, {"lmbda": 1.0, "max_length": 48}),
}
"""Each trainer's module, its data and its own settings."""


def reward(completion_ids, **_):
    return [float(sum(ids) % 7) for ids in completion_ids]


def student(seed):
    return tiny_model("llama", seed)


def chat_tokenizer():
    """GOLD needs one of bytes."""
    tokenizer = byte_tokenizer()
    tokenizer.chat_template, tokenizer.pad_token = TEMPLATE, "<pad>"
    return tokenizer


def new_engine(folder, build=student, tokenizer=None):
    build(seed=0).config.save_pretrained(folder)
    return RecordingEngine(folder, device="cpu", tokenizer=tokenizer or chat_tokenizer())


def new_trainer(kind, output_dir, build=student, extras=(), **settings):
    def saved(seed):
        """Some trainers load a reference model or a tokenizer from where the model came from."""
        folder, model = tempfile.mkdtemp(dir=output_dir), build(seed=seed)
        if model.name_or_path:
            return model
        model.save_pretrained(folder)
        extras["processing_class"].save_pretrained(folder)
        return type(model).from_pretrained(folder)

    name, data, own = KINDS[kind]
    module = importlib.import_module(name)
    extras = {"processing_class": chat_tokenizer()} | dict(extras)
    if kind in ("RLOO", "GMPO", "SDPO"):
        extras["reward_funcs"] = reward
    elif kind != "SDFT":
        extras["teacher_model"] = saved(seed=2)
    args = getattr(module, f"{kind}Config")(str(output_dir), **SETTINGS | {"max_steps": 3} | own | settings)
    dataset = datasets.Dataset.from_dict(data)
    return getattr(module, f"{kind}Trainer")(model=saved(seed=1), args=args, train_dataset=dataset, **extras)


def train(trainer, engine):
    """Gives the step, the weights' version and the largest error in a logprob, for each call of the engine."""
    calls, generate = [], engine.generate

    def checked(*arguments):
        outputs = generate(*arguments)
        (version,) = {version for output in outputs for version in output.outputs[0].weight_versions}
        calls.append((trainer.state.global_step, version, oracle_errors(trainer.model, outputs).max().item()))
        return outputs

    engine.generate = checked
    attach(trainer, engine)
    trainer.train()
    return calls


def assert_on_policy(calls, steps=3):
    assert {(step, version) for step, version, _ in calls} == {(step, step) for step in range(steps)}
    assert max(error for *_, error in calls) <= 1e-4


@pytest.fixture
def engine(tmp_path):
    with new_engine(tmp_path / "engine") as engine:
        yield engine


def test_no_trainer_with_a_vllm_backend_is_left_out():
    sources = importlib.resources.files("trl").rglob("*_trainer.py")
    texts = [text for path in sources if "= VLLMGeneration(" in (text := path.read_text())]
    assert {name for text in texts for name in re.findall(r"^class (\w+Trainer)\(", text, re.M)} == set(BATCH_METHODS)


@pytest.mark.parametrize("sleep", slow_except([False, True], False))
@pytest.mark.parametrize("kind", slow_except(list(KINDS), "RLOO", "Distillation", "SDFT", "IWOPD"))
def test_each_step_samples_from_the_current_weights_and_logs_the_engine_s_statistics(engine, tmp_path, kind, sleep):
    trainer = new_trainer(kind, tmp_path, vllm_enable_sleep_mode=sleep, temperature=0.8, top_k=30)
    assert_on_policy(train(trainer, engine))
    assert (oracle_logits(trainer.model, [5, 6]) - oracle_logits(student(seed=1), [5, 6])).abs().max() > 0.1
    params = engine.turns[0][0].params
    assert (params.temperature, params.top_k, params.max_tokens, params.stop_token_ids) == (0.8, 30, 8, (EOS,))
    assert (engine.stats()["weight_updates"], engine.stats()["sleeping_replicas"]) == (3, sleep)

    logs = trainer.state.log_history[:3]
    assert [entry["engine/weight_version"] for entry in logs] == [0, 1, 2]
    tokens = sum(len(output.outputs[0].token_ids) for turn in engine.turns for output in turn)
    assert logs[-1]["engine/generated_tokens"] == tokens


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["GOLD", "IWOPD"])
def test_vllm_sync_frequency_leaves_the_engine_on_older_weights(engine, tmp_path, kind):
    calls = train(new_trainer(kind, tmp_path, vllm_sync_frequency=2, max_steps=4), engine)
    assert [(version, error <= 1e-4) for _, version, error in calls] == [(0, True), (0, False), (2, True), (2, False)]


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["RLOO", "SDFT"])
def test_lora_is_merged(engine, tmp_path, kind):
    extras = {"peft_config": peft.LoraConfig(r=4, target_modules="all-linear")}
    trainer = new_trainer(kind, tmp_path, extras=extras, learning_rate=2e-2)
    assert_on_policy(train(trainer, engine))
    assert (oracle_logits(trainer.model, [5, 6]) - oracle_logits(student(seed=1), [5, 6])).abs().max() > 0.1


@pytest.mark.slow
def test_a_student_s_tool_turns_go_through_the_engine(tmp_path):
    tokenizer = tiny_tokenizer()
    tokenizer.response_template = RESPONSE
    settings = TOOL_USE | {"extras": TOOL_USE["extras"] | {"processing_class": tokenizer}}
    with new_engine(tmp_path / "engine", policy, tokenizer) as engine:
        assert_on_policy(train(new_trainer("Distillation", tmp_path, policy, **settings), engine))
    assert any(tokenizer.decode(turn[0].prompt_token_ids).endswith("t:7<eos>a:") for turn in engine.turns)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("RLOO", {"vllm_structured_outputs_regex": "[0-9]{2}"}),
        ("Distillation", {"generation_kwargs": {"structured_outputs": {"choice": ["12", "34"]}}}),
    ],
)
def test_completions_follow_structured_outputs(engine, tmp_path, kind, settings):
    assert_on_policy(train(new_trainer(kind, tmp_path, **settings), engine))
    assert all(re.fullmatch("[0-9]{2}", output.outputs[0].text) for turn in engine.turns for output in turn)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["RLOO", "Distillation"])
def test_a_multimodal_wrapper_trains_on_text_with_its_processor(tmp_path, kind):
    def build(seed):
        return tiny_wrapper("llava", seed=seed, vocab_size=len(tokenizer))

    tokenizer = chat_tokenizer()
    tokenizer.add_tokens(["<image>"])
    images = transformers.CLIPImageProcessorPil()
    processor = transformers.LlavaProcessor(images, tokenizer, 14, chat_template=PARTS_TEMPLATE)
    with new_engine(tmp_path / "engine", build, tokenizer) as engine:
        assert_on_policy(train(new_trainer(kind, tmp_path, build, {"processing_class": processor}), engine))


def test_a_trainer_that_does_not_generate_through_the_backend_is_refused(engine, tmp_path):
    trainer = transformers.Trainer(policy(), transformers.TrainingArguments(str(tmp_path), use_cpu=True))
    with pytest.raises(ConfigError, match=r"another trainer with TRL's vLLM backend \(RLOOTrainer, Dist"):
        attach(trainer, engine)

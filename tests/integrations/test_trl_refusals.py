import datasets
import peft
import pytest
import trl

from rollout import ConfigError, InvalidRequestError, NotReadyError, WeightSyncError
from rollout.integrations import trl as integration
from rollout.integrations.trl import attach

from ..processes import run_python
from .trl_runs import (
    CHATS,
    PICTURES,
    TOKENS,
    RecordingEngine,
    assert_on_policy,
    new_trainer,
    policy,
    save_policy,
    tiny_tokenizer,
)


@pytest.fixture(scope="module")
def engine(tmp_path_factory):
    with RecordingEngine(save_policy(tmp_path_factory.mktemp("policy")), device="cpu", max_model_len=64) as engine:
        yield engine


def assert_refused(trainer, engine, message, error=ConfigError):
    before = dict(vars(trainer)), list(trainer.callback_handler.callbacks)
    with pytest.raises(error, match=message):
        attach(trainer, engine)
    assert (vars(trainer), trainer.callback_handler.callbacks) == before


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"generation_kwargs": {"num_beams": 2, "typical_p": 0.5}}, "'num_beams', 'typical_p'"),
        ({"generation_kwargs": {"n": 2}}, r"has \['n'\]"),
        ({"generation_kwargs": {"max_tokens": 4, "max_new_tokens": 5}}, "both 'max_new_tokens' and 'max_tokens'"),
        ({"generation_kwargs": {"temperature": 0.5}}, "temperature 0.5, but the trainer's logprobs use 1.0"),
        ({"generation_kwargs": {"do_sample": False}}, "temperature 0.0"),
        ({"max_completion_length": 64}, "completions of 64 tokens .* the engine holds 64"),
        ({"generation_kwargs": {"max_new_tokens": 99}}, "completions of 99 tokens"),
        ({"top_p": 1.5}, "top_p must be"),
        ({"generation_kwargs": {"structured_outputs": {"regexp": "a+"}}}, "did you mean 'regex'"),
        ({"use_transformers_continuous_batching": True}, "use_transformers_continuous_batching"),
        ({"vllm_tensor_parallel_size": 2}, "give tensor_parallel_size to the RolloutPool"),
        ({"loss_type": "vespo"}, "vllm_importance_sampling_mode"),
        ({"extras": {"rollout_func": lambda prompts, trainer: {}}}, "rollout_func"),
        (
            {"extras": {"processing_class": tiny_tokenizer([*TOKENS[:-1], "!"])}},
            "'!' has id 43 in the trainer's and None",
        ),
    ],
)
def test_what_cannot_be_served_is_named_and_the_trainer_is_left_alone(engine, tmp_path, settings, message):
    assert_refused(new_trainer(engine, tmp_path, **settings), engine, message)


def test_a_trainer_that_uses_vllm_is_refused(engine, tmp_path):
    trainer = new_trainer(engine, tmp_path)
    trainer.args.use_vllm = True  # with no vLLM installed, it cannot be built so
    assert_refused(trainer, engine, "use_vllm=True")


def test_arguments_of_the_wrong_kind_are_named(engine, tmp_path):
    trainer = new_trainer(engine, tmp_path)
    assert_refused(trainer, "a/model", "engine must be an Engine or a RolloutPool, but is 'a/model'")
    for wrong in (engine, trl.GRPOTrainer, None):
        with pytest.raises(ConfigError, match="trainer must be an instance of trl.GRPOTrainer"):
            attach(wrong, engine)


def test_an_engine_needs_no_tokenizer_but_must_be_open(tmp_path):
    policy().config.save_pretrained(tmp_path / "bare")
    with RecordingEngine(tmp_path / "bare", device="cpu") as engine:
        trainer = new_trainer(engine, tmp_path, CHATS, max_steps=1)
        attach(trainer, engine)
        trainer.train()
    assert_on_policy(trainer.batches)
    assert_refused(new_trainer(engine, tmp_path), engine, "closed", NotReadyError)


@pytest.mark.parametrize("version", ["1.19.1", "1.22.0.dev0", "2.0.0rc1"])
def test_a_release_out_of_range_is_named(engine, tmp_path, monkeypatch, version):
    trainer = new_trainer(engine, tmp_path)
    monkeypatch.setattr(trl, "__version__", version)
    assert_refused(trainer, engine, f"TRL {version} is not supported, .* install trl==1.21")


def test_a_subclass_that_goes_round_the_engine_is_found_out(engine, tmp_path):
    class Parrot(trl.GRPOTrainer):
        def _generate_single_turn(self, prompt_ids, *_, **__):
            return prompt_ids, None, None

    trainer = new_trainer(engine, tmp_path, kind=Parrot)
    attach(trainer, engine)
    with pytest.raises(ConfigError, match="Parrot generated without the engine"):
        trainer.train()


@pytest.mark.parametrize(
    ("prompt", "settings", "message"),
    [
        ("1" * 64, {}, "64 tokens leave no room for a new one under max_model_len=64"),
        ([{"role": "user", "content": [{"type": "video", "video": "a.mp4"}]}], {}, "part of type 'video'"),
        (CHATS[0], PICTURES, "a tool returned an image"),
    ],
)
def test_prompts_that_cannot_be_served_stop_the_run(engine, tmp_path, prompt, settings, message):
    trainer = new_trainer(engine, tmp_path, [prompt] * 8, **settings)
    attach(trainer, engine)
    with pytest.raises(InvalidRequestError, match=message):
        trainer.train()


def test_an_adapter_that_cannot_be_merged_stops_the_run_before_it_generates(engine, tmp_path):
    dora = peft.LoraConfig(r=4, target_modules=["q_proj"], use_dora=True)
    trainer = new_trainer(engine, tmp_path, extras={"peft_config": dora})
    attach(trainer, engine)
    with pytest.raises(WeightSyncError, match="(?i)dora"):
        trainer.train()
    assert not trainer.batches


def test_a_column_of_images_is_refused(engine, tmp_path):
    trainer = new_trainer(engine, tmp_path, CHATS)
    trainer.train_dataset = datasets.Dataset.from_dict({"prompt": CHATS, "image": ["a.png"] * 8})
    attach(trainer, engine)
    with pytest.raises(InvalidRequestError, match="part of type 'image'"):
        trainer.train()


def test_the_module_offers_two_names_and_imports_neither_trl_nor_ray():
    assert integration.__all__ == ["async_trainer", "attach"]
    assert (
        run_python("-c", "import sys, rollout.integrations.trl; print({'trl', 'ray'} & set(sys.modules))") == "set()\n"
    )

import socket
from urllib.parse import urlsplit

import datasets
import peft
import pytest
import trl
from trl.generation.weight_transfer import WeightTransferClient
from trl.trainer import async_grpo_trainer

from rollout import ConfigError, Engine
from rollout.integrations.trl import async_trainer, attach
from rollout.server import serve

from ..models import oracle_logits
from .trl_async_runs import ASYNC_SETTINGS, Oracle, new_async_trainer
from .trl_runs import CHATS, TOKENS, RecordingEngine, RecordingPool, gaps, policy, save_policy, tiny_tokenizer


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_policy(tmp_path_factory.mktemp("policy"))


@pytest.fixture
def engine(folder):
    with RecordingEngine(folder, device="cpu", max_model_len=64) as engine:
        yield engine


def assert_follows(trainer, oracle, versions=(2, 3, 4, 5)):
    """The weights are first sent before any step, as version 1."""
    assert oracle.versions == list(versions) and max(oracle.errors) <= 1e-4
    assert [entry["engine/weight_version"] for entry in trainer.state.log_history[-1 - len(versions) : -1]] == [
        *versions
    ]
    trainer.model.set_attn_implementation("sdpa")
    assert (oracle_logits(trainer.model, [5, 6]) - oracle_logits(policy(seed=1), [5, 6])).abs().max() > 0.1


def assert_closed(url):
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection((urlsplit(url).hostname, urlsplit(url).port))


def test_it_trains_with_sampling_replay_and_leaves_nothing_behind(engine, tmp_path):
    with new_async_trainer(engine, tmp_path, temperature=0.8, top_k=20, top_p=0.9) as trainer:
        assert async_grpo_trainer.WeightTransferClient is WeightTransferClient
        trainer.train()
    assert_follows(trainer, trainer.oracle)
    assert gaps(trainer)[0] <= 1e-4  # later steps may have older samples
    assert_closed(trainer.args.vllm_server_base_url)


@pytest.mark.slow
def test_it_trains_against_a_pool_and_resumes(local_ray, folder, tmp_path):
    with RecordingPool(folder, devices=["cpu", "cpu"], max_model_len=64, stage_updates=True) as pool:
        settings = {"save_strategy": "steps", "save_steps": 2, "token_budget": None}
        with new_async_trainer(pool, tmp_path, **settings) as trainer:
            trainer.train()
        assert_follows(trainer, trainer.oracle)
        assert gaps(trainer)[0] <= 1e-4
        assert all(stats["generated_tokens"] for stats in pool.replica_stats().values())

        with new_async_trainer(pool, tmp_path, **settings) as resumed:
            resumed.train(resume_from_checkpoint=str(tmp_path / "checkpoint-2"))
        assert_follows(resumed, resumed.oracle, versions=(5, 6))
        assert gaps(resumed)[2] <= 1e-4


@pytest.mark.slow
def test_lora_is_merged_and_score_centering_gets_the_sampler_s_likeliest_tokens(engine, tmp_path, caplog):
    extras = {"peft_config": peft.LoraConfig(r=4, target_modules="all-linear")}
    settings = {"learning_rate": 2e-2, "score_centering": True, "num_sampler_logprobs": 4}
    with new_async_trainer(engine, tmp_path, extras, **settings) as trainer:
        trainer.train()
    assert_follows(trainer, trainer.oracle)
    assert gaps(trainer)[0] <= 1e-4 and 0.1 < trainer.state.log_history[0]["sampling/sampler_mass"] <= 1
    assert "--enable-lora" not in caplog.text


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:You are importing from 'trl.experimental'")
def test_a_student_learns_from_a_served_teacher(engine, folder, tmp_path, monkeypatch):
    from trl.experimental.async_distillation import AsyncDistillationConfig, AsyncDistillationTrainer

    monkeypatch.setattr(f"{AsyncDistillationTrainer.__module__}.get_peak_flops_per_device", lambda *_: None)
    policy(seed=1).save_pretrained(tmp_path / "student")
    with Engine(folder, device="cpu", max_model_len=64) as teacher, serve(teacher) as server:
        own = {"teacher_server_urls": {"default": server.url}, "model_init_kwargs": {"attn_implementation": "sdpa"}}
        args = AsyncDistillationConfig(str(tmp_path), dtype="float32", **ASYNC_SETTINGS | own)
        arguments = {"processing_class": tiny_tokenizer(), "callbacks": [oracle := Oracle(engine)]}
        arguments["train_dataset"] = datasets.Dataset.from_dict({"prompt": CHATS})
        with async_trainer(engine, AsyncDistillationTrainer, str(tmp_path / "student"), args=args, **arguments) as run:
            run.train()
        assert teacher.stats()["prefill_tokens"]
    assert_follows(run, oracle)


def test_what_cannot_be_served_is_named(engine, tmp_path, monkeypatch):
    def assert_refused(message, engine=engine, **settings):
        with pytest.raises(ConfigError, match=message), new_async_trainer(engine, tmp_path, **settings):
            pass

    assert_refused("engine must be an Engine or a RolloutPool", engine="a/model")
    assert_refused("completions of 64 tokens", max_completion_length=64)
    assert_refused("the tokenizers differ", extras={"processing_class": tiny_tokenizer([*TOKENS[:-1], "!"])})
    monkeypatch.setattr(trl, "__version__", "1.99.0")
    assert_refused("TRL 1.99.0 is not supported")


def test_a_constructor_that_fails_leaves_no_server_and_no_change_in_trl(engine, tmp_path):
    args = trl.AsyncGRPOConfig(str(tmp_path), **ASYNC_SETTINGS)
    with (
        pytest.raises(TypeError, match="rewards"),
        async_trainer(engine, trl.AsyncGRPOTrainer, "", args=args, rewards=1),
    ):
        pass
    assert_closed(args.vllm_server_base_url)
    assert async_grpo_trainer.WeightTransferClient is WeightTransferClient


def test_each_kind_of_trainer_is_sent_to_its_own_function(engine, tmp_path):
    args = trl.GRPOConfig(str(tmp_path), use_cpu=True, bf16=False)
    for kind, message in ((trl.GRPOTrainer, "take attach"), (trl.AsyncGRPOTrainer, "must be an AsyncGRPOConfig")):
        with pytest.raises(ConfigError, match=message), async_trainer(engine, kind, policy(), args=args):
            pass
    with new_async_trainer(engine, tmp_path) as trainer, pytest.raises(ConfigError, match="with async_trainer"):
        attach(trainer, engine)

"""Runs the manual's Python as it stands, on tiny models under the names that it uses, and on eight fake GPUs."""

import asyncio
import contextlib

import datasets
import numpy
import peft
import pytest
import ray
import torch
import trl
from ray.util.placement_group import placement_group, remove_placement_group
from torch import distributed as dist

import rollout
from examples.trl_stand_ins import install_stand_ins
from rollout.common.environment import temporary_environment

from ..clusters import wait_until_nothing_is_held
from ..integrations.openrlhf_trainer import HOST, init_process_group, loopback_store
from ..integrations.trl_async_runs import ASYNC_SETTINGS
from ..integrations.trl_async_runs import reward as async_reward
from ..integrations.trl_runs import CHATS, PLAIN, SETTINGS, TOKENS, gaps, policy, save_policy
from ..models import assert_matches_oracle, fixed, random_prompts, tiny_model
from ..processes import PATH
from .pages import code_of

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine whose only GPUs are fake")
MODEL = "Qwen/Qwen3-8B"
PROMPTS = random_prompts(9, 4, vocab=len(TOKENS))


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """The working directory of this process and of Ray."""
    folder = tmp_path_factory.mktemp("reader")
    save_policy(folder / MODEL)
    with contextlib.chdir(folder):
        yield folder


@pytest.fixture(scope="module")
def eight_gpus(home):
    variables = {"ROLLOUT_FAKE_GPUS": ",".join(f"GPU-{index}" for index in range(8)), "PYTHONPATH": PATH}
    with temporary_environment(variables):
        rollout.start_local_ray(num_cpus=2, num_gpus=8, object_store_memory=1 << 28)
        yield
        ray.shutdown()


class Reader:
    """Keeps the engines and pools that the code makes without naming them, and closes them in the end."""

    def __init__(self, home, stack):
        self.home, self.made, self._stack = home, [], stack

    def run(self, place, **names):
        names |= {"Engine": self._kept(rollout.Engine), "RolloutPool": self._kept(rollout.RolloutPool)}
        names = {name: getattr(rollout, name) for name in rollout.__all__} | names
        names |= {"rollout": rollout, "torch": torch, "numpy": numpy}
        for code in code_of(place):
            exec(code.replace('"/data/', f'"{self.home}/data/'), names)
        return names

    def _kept(self, kind):
        def make(*arguments, **options):
            self.made.append(self._stack.enter_context(kind(*arguments, **options)))
            return self.made[-1]

        make.from_actors = getattr(kind, "from_actors", None)
        return make


@pytest.fixture
def reader(home):
    with contextlib.ExitStack() as stack:
        yield Reader(home, stack)


@pytest.fixture
def pool(eight_gpus):
    with rollout.RolloutPool(MODEL, devices=["cpu"], max_model_len=64) as pool:
        yield pool


@pytest.fixture
def default_group(tmp_path):
    with temporary_environment({"GLOO_SOCKET_IFNAME": "lo"}):
        dist.init_process_group("gloo", store=dist.FileStore(str(tmp_path / "store"), 1), rank=0, world_size=1)
        yield
        dist.destroy_process_group()


def assert_serves(model, engine):
    assert_matches_oracle(model, engine.generate(PROMPTS, fixed(4)))


def test_getting_started(reader, home):
    save_policy(home / "HuggingFaceTB/SmolLM2-135M-Instruct")
    names = reader.run("getting-started")
    assert len(names["outputs"][0].outputs) == 8
    assert_matches_oracle(policy(), names["outputs"])
    assert ((names["logprobs"] - names["batch"]["logprobs"][:, 1:]) * names["mask"]).abs().max() <= 1e-4
    assert names["model"].lm_head.weight.grad is not None and names["report"].version == 1


@pytest.mark.slow
def test_deployment(eight_gpus, reader, default_group):
    group = placement_group([{"CPU": 0.1}] * 2 + [{"GPU": 1}] * 2)
    names = reader.run("deployment", model=MODEL, pg=group)
    pools = [*reader.made, names["pool"]]
    assert [worker.uuid for worker in pools[0].workers()] == ["GPU-4", "GPU-5", "GPU-6", "GPU-7"]
    assert [pool.stats()["replicas"] for pool in pools] == [2, 2, 1, 1, 2]
    for pool in pools:
        assert_serves(policy(), pool)
        pool.close()
    for actor in names["actors"]:
        ray.kill(actor)
    remove_placement_group(group)
    wait_until_nothing_is_held()


def test_generation(reader, pool):
    async def reward(text):
        return len(text)

    outputs, future = pool.generate(PROMPTS, fixed(5, temperature=0.7)), pool.submit(PROMPTS[0], fixed(50))
    given = {"outputs": outputs, "future": future, "prompt": PROMPTS[0], "tool_ids": PROMPTS[1]}
    names = reader.run("generation", model=policy(), pool=pool, temperature=0.7, reward=reward, **given)
    assert names["log_ratio"].shape == (2, 13) and names["log_ratio"].abs().max() <= 1e-4
    assert len(asyncio.run(names["episode"](PROMPTS[0]))) == 8
    assert len(names["output"].outputs[0].token_ids) == 50
    assert_matches_oracle(policy(), [names["output"], names["streamed"]])
    assert names["rows"]["attention_mask"].sum() - names["rows"]["completion_mask"].sum() == 9 + 4
    assert names["ids"].shape == names["top"].shape == (8, 5)


@pytest.mark.slow
def test_weight_updates(reader, pool):
    assert reader.run("weight-updates#updating-the-weights", pool=pool, model=policy(1))["report"].version == 1
    assert_serves(policy(1), pool)


@pytest.mark.slow
def test_sleep(reader, pool):
    def train_step(model, groups):
        assert pool.stats()["sleeping_replicas"] == 1
        model.load_state_dict(policy(1).state_dict())

    names = {"pool": pool, "model": policy(), "prompts": PROMPTS, "params": fixed(2), "train_step": train_step}
    reader.run("weight-updates#sleep", **names)
    assert_serves(policy(1), pool)


@pytest.mark.slow
def test_loaders(eight_gpus, reader, home):
    policy(1).save_pretrained(home / "data/run/global_step400")
    numpy.savez(home / "data/policy.npz", **policy(2).state_dict())
    adapted = peft.get_peft_model(policy(), peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False))
    adapted.peft_config["default"].base_model_name_or_path = MODEL
    adapted.save_pretrained("runs/lora")
    reader.run("models#loading-weights")
    reader.run("models#writing-a-loader")
    for model, engine in zip([policy(1), adapted, adapted, policy(2)], reader.made, strict=True):
        assert_serves(model, engine)


def test_routing_replay(reader, checkpoint):
    with rollout.Engine(checkpoint("qwen3_moe")[1], max_model_len=16) as engine:
        names = reader.run("models#native-families", pool=engine, prompts=PROMPTS)
    routes = torch.from_numpy(names["routes"])
    assert routes.shape[1:] == (2, 3) and torch.equal(names["batch"]["routed_experts"][0, : len(routes)], routes)


def test_other_models(reader):
    gpt2 = tiny_model("llama", model_type="gpt2")
    gpt2.save_pretrained("distilbert/distilgpt2")
    reader.run("models#other-models", llama_folder=MODEL)
    for model, engine in zip([gpt2, policy()], reader.made, strict=True):
        assert_serves(model, engine)


def test_server(reader):
    with rollout.Engine(MODEL, max_model_len=64) as engine:
        (choice,) = reader.run("server", pool=engine, model=policy(1))["answer"].choices
        assert choice.weight_versions == [0] * len(choice.logprobs.content) and engine.weight_version == 1


def test_fp8(reader):
    names, ids = reader.run("fp8", model=policy(1)), torch.tensor(PROMPTS[:1])
    with names["engine"] as engine:
        scores = torch.tensor(engine.score(PROMPTS[:1]))
    aligned, stock = ((rollout.token_logprobs(each, ids) - scores).abs().max() for each in (names["model"], policy(1)))
    assert aligned <= 1e-4 < stock


def test_speculation(reader, always_drafting):
    names = reader.run("speculation", prompts=PROMPTS)
    with names["engine"]:
        assert names["stats"]["draft_tokens"] > names["stats"]["accepted_draft_tokens"]
    assert_matches_oracle(policy(), names["outputs"])


def test_from_vllm(reader):
    output = reader.run("from-vllm")["output"]
    assert len(output.outputs) == 2
    assert_matches_oracle(policy(), [output])


@pytest.mark.slow
def test_trl(reader, tmp_path):
    def reward(completions, **_):
        return [float(len(text)) for text in completions]

    sizes = {"max_steps": 2, "logging_steps": 1, "max_completion_length": 8}
    config = trl.GRPOConfig(str(tmp_path), use_cpu=True, bf16=False, report_to="none", **sizes)
    dataset = datasets.Dataset.from_dict({"prompt": PLAIN})
    names = reader.run("trl#attaching-an-engine", reward=reward, config=config, dataset=dataset)
    assert len(gaps(names["trainer"])) == 2 and max(gaps(names["trainer"])) <= 1e-4


@pytest.mark.slow
def test_trl_distillation(reader, home, tmp_path):
    policy(1).save_pretrained(save_policy(home / "Qwen/Qwen3-0.6B"))
    config = trl.DistillationConfig(str(tmp_path), **SETTINGS)
    names = reader.run("trl#distillation", config=config, dataset=datasets.Dataset.from_dict({"prompt": CHATS}))
    assert [entry["engine/weight_version"] for entry in names["trainer"].state.log_history[:2]] == [0, 1]


@pytest.mark.slow
def test_trl_asynchronous(eight_gpus, reader, tmp_path):
    install_stand_ins()
    config = trl.AsyncGRPOConfig(str(tmp_path), dtype="float32", **ASYNC_SETTINGS)
    dataset = datasets.Dataset.from_dict({"prompt": CHATS})
    names = reader.run("trl#asynchronous-trainers", reward=async_reward, config=config, dataset=dataset)
    assert len(gaps(names["trainer"])) == 4 and gaps(names["trainer"])[0] <= 1e-4


@pytest.mark.slow
def test_openrlhf(eight_gpus, reader):
    store, model = loopback_store(), policy(1)
    with temporary_environment({"GLOO_SOCKET_IFNAME": "lo"}):
        place = {"host": HOST, "port": store.port, "backend": "gloo", "init_process_group": init_process_group}
        names = reader.run("openrlhf#the-actor-for-other-trainers", model=model, prompts=PROMPTS, **place)
    ray.kill(names["engine"])
    dist.destroy_process_group(names["group"])
    assert_matches_oracle(model, names["outputs"])

"""`rollout openrlhf` and its stand-in for vLLM, as far as they need no OpenRLHF."""

import asyncio
import os
import sys

import pytest
import ray
import torch

from rollout import InvalidRequestError, NotReadyError, WeightSyncError
from rollout.__main__ import _parse
from rollout.integrations.openrlhf import SamplingParams
from rollout.integrations.openrlhf.async_engine import AsyncEngineArgs, AsyncLLMEngine
from rollout.integrations.openrlhf.command import run
from rollout.integrations.openrlhf.communicator import PyNcclCommunicator, StatelessProcessGroup

from ..models import EOS, oracle_logprobs, random_prompts, tiny_model
from ..processes import LOOPBACK, addresses, family, free_port, run_fresh_python

ONE_ENGINE = ["--vllm.num_engines", "1"]
(PROMPT,) = random_prompts(9)


def install_release(site, release):
    (info := site / f"openrlhf-{release}.dist-info").mkdir()
    (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: openrlhf\nVersion: {release}\n")


def test_openrlhf_s_flags_are_passed_on_as_they_were_written():
    flags = ["--data.input_key", "a_b", "--data.input_template", "-- {}", "--eval.steps", "-1", "--e", "--help"]
    parsed = _parse(["openrlhf", *flags[:2], "--engine-options", '{"max_num_seqs": 4}', *flags[2:]])
    assert parsed == {"command": "openrlhf", "engine_options": {"max_num_seqs": 4}, "flags": flags}


@pytest.mark.parametrize(
    "flags",
    [
        "--vllm.num_engines 0",
        "--data.max_images_per_prompt 1",
        "--ds.lora.ran=8",
        "--ds.load_in_4bit",
        "--use_ms",
        "--vllm.sync_with_ray --vllm.sync_backend gloo",
    ],
)
def test_a_flag_that_cannot_take_effect_is_refused_by_name(flags, capsys):
    assert run([*ONE_ENGINE, *flags.split()], {}) == 1
    assert capsys.readouterr().err.startswith(f"rollout openrlhf: {flags.replace('=', ' ').split()[0]}")


@pytest.mark.parametrize(
    ("release", "options", "cause"),
    [
        ("0.11.3", {}, "OpenRLHF 0.11.3 is not supported; install openrlhf==0.11.2"),
        ("0.11.2", {"max_num_seq": 4}, "did you mean 'max_num_seqs'"),
        ("0.11.2", {"tensor_parallel_size": 2}, "unknown option 'tensor_parallel_size'"),
        ("0.11.2", {"model": "other"}, "cannot name a model"),
    ],
)
def test_an_unknown_release_or_option_is_refused(release, options, cause, tmp_path, monkeypatch, capsys):
    install_release(tmp_path, release)
    monkeypatch.syspath_prepend(tmp_path)
    assert run(ONE_ENGINE, options) == 1
    assert cause in capsys.readouterr().err


def test_the_stand_in_hides_vllm_only_in_a_process_that_installs_it(tmp_path):
    (tmp_path / "vllm.py").write_text("__version__ = 'real'")
    script = """if True:
        import subprocess, sys
        from rollout.integrations.openrlhf import command, stand_in
        assert "vllm" not in sys.modules
        stand_in.install()
        import vllm.distributed.utils
        from vllm.inputs import TokensPrompt
        assert "torch" not in sys.modules and not hasattr(vllm, "LLM")
        print(vllm.__version__, TokensPrompt(prompt_token_ids=[1]))
        subprocess.run([sys.executable, "-c", "import vllm; print(vllm.__version__)"])
    """
    assert run_fresh_python("-c", script, cwd=tmp_path).splitlines() == ["0.29.0 {'prompt_token_ids': [1]}", "real"]


@pytest.mark.slow
def test_on_a_shared_cluster_only_the_command_s_job_has_the_stand_in(local_ray):
    script = """if True:
        import ray
        from rollout.integrations.openrlhf import command, stand_in
        command._start_job(ray.init, {"seed": 7}, runtime_env={"env_vars": {}})
        look = ray.remote(lambda: (__import__("vllm").__version__, stand_in.engine_options()))
        print(ray.get(look.remote()), ray.get_runtime_context().gcs_address)
    """
    address = ray.get_runtime_context().gcs_address
    assert f"('0.29.0', {{'seed': 7}}) {address}" in run_fresh_python("-c", script, RAY_ADDRESS=address)
    assert not ray.get(ray.remote(lambda: "vllm" in sys.modules).remote())


@ray.remote(num_cpus=0)
class Holder:
    """An asynchronous actor around the engine, as OpenRLHF has one."""

    async def __init__(self, folder):
        options = {"max_num_seqs": 8, "kv_cache_bytes": 1 << 24, "enforce_eager": False, "max_logprobs": 1}
        self.llm = AsyncLLMEngine.from_engine_args(AsyncEngineArgs(model=str(folder), **options))

    async def call(self, method, *args, **kwargs):
        return await getattr(self.llm, method)(*args, **kwargs)

    async def generate(self, **fields):
        (output,) = [each async for each in self.llm.generate({"prompt_token_ids": PROMPT}, fields, "id")]
        return output.outputs[0]

    async def generate_in_another_loop(self, **fields):
        return await asyncio.to_thread(asyncio.run, self.generate(**fields))

    async def await_unfinished(self, count):
        while self.llm.output_processor.get_num_unfinished_requests() != count:
            await asyncio.sleep(0.01)


class Trainer:
    def __init__(self, holder):
        self.holder, port = holder, free_port()
        joining = holder.call.remote(
            "collective_rpc", "init_process_group", ("127.0.0.1", port, 1, 2, "openrlhf", "gloo", False)
        )
        self.communicator = PyNcclCommunicator(StatelessProcessGroup.create("127.0.0.1", port, 0, 2), 0)
        ray.get(joining)

    def call(self, *args, **kwargs):
        return ray.get(self.holder.call.remote(*args, **kwargs))

    def send(self, name, weight, last):
        receiving = self.holder.call.remote("collective_rpc", "update_weight", (name, weight.dtype, weight.shape, last))
        self.communicator.broadcast(weight.data, src=0, stream=None)
        ray.get(receiving)

    def update(self, model):
        weights = list(model.named_parameters())
        for name, weight in weights:
            self.send(name, weight, name == weights[-1][0])

    def assert_serves(self, model, sample=None):
        sample = sample or ray.get(self.holder.generate.remote(max_tokens=4, logprobs=1))
        logprobs = [entry[token].logprob for token, entry in zip(sample.token_ids, sample.logprobs, strict=True)]
        expected = oracle_logprobs(model, PROMPT + sample.token_ids)[len(PROMPT) - 1 :]
        torch.testing.assert_close(torch.tensor(logprobs), expected, rtol=0, atol=1e-4)


@pytest.fixture(scope="module")
def trainer(local_ray, checkpoint):
    return Trainer(Holder.remote(checkpoint()[1]))


def test_an_update_arrives_between_the_two_halves_of_a_wake(trainer):
    trainer.call("sleep", level=1)
    trainer.call("wake_up", tags=["weights"])
    trainer.update(new := tiny_model(seed=1))
    assert trainer.call("is_sleeping")
    with pytest.raises(NotReadyError, match="asleep"):
        trainer.assert_serves(new)
    trainer.call("wake_up", tags=["kv_cache"])
    trainer.assert_serves(new)
    assert addresses(family(os.getpid())) <= LOOPBACK


def test_a_request_waits_through_a_pause_and_gets_the_new_weights(trainer):
    trainer.call("pause_generation", mode="keep")
    waiting = trainer.holder.generate_in_another_loop.remote(max_tokens=4, logprobs=0)
    ray.get(trainer.holder.await_unfinished.remote(1), timeout=60)
    trainer.update(new := tiny_model(seed=2))
    assert ray.wait([waiting], timeout=0.2)[0] == []
    trainer.call("resume_generation")
    trainer.assert_serves(new, ray.get(waiting))
    ray.get(trainer.holder.await_unfinished.remote(0), timeout=60)


def test_the_rest_of_a_failed_update_is_refused(trainer):
    trainer.update(old := tiny_model(seed=1))
    first, *rest = (new := tiny_model(seed=2)).named_parameters()
    trainer.send(*first, last=False)
    for name, weight in [("value_head.weight", torch.ones(3)), *rest]:
        with pytest.raises(WeightSyncError, match="no weight 'value_head.weight'"):
            trainer.send(name, weight, name == rest[-1][0])
    trainer.assert_serves(old)
    trainer.update(new)
    trainer.assert_serves(new)


def test_outputs_have_vllm_s_form(trainer):
    def sample(**fields):
        return ray.get(trainer.holder.generate.remote(**vars(SamplingParams(max_tokens=2, **fields))))

    ended, stopped = sample(logit_bias={EOS: 1e4}), sample(allowed_token_ids=[7], stop_token_ids=[7], logprobs=1)
    assert (ended.token_ids, ended.finish_reason, ended.stop_reason, ended.logprobs) == ([EOS], "stop", None, None)
    assert (stopped.stop_reason, stopped.logprobs[0][7].logprob, stopped.cumulative_logprob) == (7, 0, 0)
    with pytest.raises(InvalidRequestError, match="prompt_logprobs"):
        ray.get(trainer.holder.generate.remote(prompt_logprobs=1))

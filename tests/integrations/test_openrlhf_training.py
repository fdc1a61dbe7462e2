"""`rollout openrlhf` with the released OpenRLHF, on the GPU if there is one.

`openrlhf_site/sitecustomize.py` has what is stood in for. To reuse an environment that has OpenRLHF, name its folder
in ROLLOUT_TEST_OPENRLHF_ENV.
"""

import ast
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
import torch
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from ..installation.conftest import Environment, run
from ..manual.pages import code_of
from ..models import tiny_model
from ..processes import LOOPBACK, ROOT, addresses, family, wait_until_gone

pytestmark = [pytest.mark.install, pytest.mark.timeout(1800)]
ON_GPU = torch.cuda.is_available()
SITE = Path(__file__).with_name("openrlhf_site")
REQUIREMENTS = ["deepspeed==0.19.6", "ray[default]==2.55.0", "transformers==5.15.0"]
REQUIREMENTS += ["accelerate", "aiohttp", "datasets", "ninja", "peft", "pillow", "pylatexenc", "torchdata"]
"""Those of OpenRLHF's that these runs import, except flash-attn, which builds only with CUDA."""
TOKENS = ["<pad>", "?", "<eos>", *"0123456789+= abcdefghijklmnopqrstuvwxyz:.,!-*"]
STEPS, PROMPTS, SAMPLES = 6, 4, 8
SMALL = f"""
    --actor.num_gpus_per_node 1 --ref.num_gpus_per_node 1 --critic.num_gpus_per_node 1 --vllm.num_engines 1
    --data.prompt_dataset prompts.jsonl --data.max_len 32 --rollout.max_new_tokens 8 --rollout.temperature 0.8
    --rollout.batch_size {PROMPTS} --rollout.n_samples_per_prompt {SAMPLES} --rollout.micro_batch_size 16
    --train.batch_size {PROMPTS * SAMPLES} --train.micro_batch_size 16
    --actor.adam.lr 3e-3 --actor.lr_scheduler constant --ds.attn_implementation sdpa
    --algo.advantage.is_correction_level token --algo.advantage.is_correction_threshold 0.9 1.1
""".split()
BROADCAST = ["--vllm.sync_backend", "nccl" if ON_GPU else "gloo"]
ENGINE = {"max_num_seqs": 32, "kv_cache_bytes": 1 << 24, "share_gpus_for_tests": True, "timeout": 300}


def save_tokenizer(folder):
    backend = Tokenizer(models.WordLevel({token: i for i, token in enumerate(TOKENS)}, unk_token="?"))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.Split(Regex("."), "isolated"), decoders.Fuse()
    PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<eos>", pad_token="<pad>").save_pretrained(folder)


@pytest.fixture(scope="module")
def environment(tmp_path_factory):
    if folder := os.environ.get("ROLLOUT_TEST_OPENRLHF_ENV"):
        yield Path(folder)
        return
    folder = Environment(tmp_path_factory.mktemp("openrlhf")).folder
    install = [sys.executable, "-m", "pip", "--python", folder / "bin" / "python", "install", "--no-compile"]
    run(*install, ROOT, f"torch=={torch.__version__.partition('+')[0]}", *REQUIREMENTS, cwd=folder)
    run(*install, "--no-deps", "openrlhf==0.11.2", cwd=folder)
    yield folder
    shutil.rmtree(folder)


@pytest.fixture
def command(environment, tmp_path, tmp_path_factory):
    """Runs it to its end, and gives its status and its output. It must keep to loopback, and leave no process."""
    save_tokenizer(tmp_path / "policy")
    tiny_model("llama", vocab_size=len(TOKENS), initializer_range=0.05).save_pretrained(tmp_path / "policy")
    rows = [json.dumps({"input": f"{i}+{i}=", "label": str(2 * i)}) for i in range(STEPS * PROMPTS)]
    (tmp_path / "prompts.jsonl").write_text("\n".join(rows))
    variables = {
        name: value for name, value in os.environ.items() if not name.startswith(("RAY_", "TESTS_", "TRITON_I"))
    }
    # Ray would refuse to count more GPUs than a mask shows.
    variables["TESTS_GPU"] = variables.pop("CUDA_VISIBLE_DEVICES", "").partition(",")[0] or "0"
    variables.setdefault("TORCH_EXTENSIONS_DIR", str(tmp_path_factory.getbasetemp() / "openrlhf-extensions"))
    variables |= {
        "PATH": f"{environment / 'bin'}{os.pathsep}{os.environ['PATH']}",
        "PYTHONPATH": f"{SITE}{os.pathsep}{os.environ['PYTHONPATH']}",
        "RAY_OVERRIDE_RESOURCES": json.dumps({"CPU": 8, "GPU": 6, "object_store_memory": 1 << 28}),
        "RAY_DEDUP_LOGS": "0",
        "RAY_enable_worker_prestart": "0",
        "PYTHONDONTWRITEBYTECODE": "",
        "HF_HUB_OFFLINE": "1",
        "HF_DATASETS_CACHE": str(tmp_path / "datasets"),
        **({} if ON_GPU else {"ROLLOUT_FAKE_GPUS": "GPU-0", "DS_ACCELERATOR": "cpu"}),
    }

    def run_command(*flags, **engine):
        words = [environment / "bin" / "python", "-m", "rollout", "openrlhf", *flags]
        words += ["--actor.model_name_or_path", "policy", "--engine-options", json.dumps(ENGINE | engine)]
        members, seen = set(), set()
        with (tmp_path / "log").open("w") as log:
            process = subprocess.Popen(words, cwd=tmp_path, env=variables, stdout=log, stderr=log)
        try:
            while process.poll() is None:
                members |= set(family(process.pid))
                seen |= addresses(members)
                time.sleep(1)
            wait_until_gone(*(member.pid for member in members))
        finally:
            for member in filter(psutil.Process.is_running, members):
                member.kill()
        assert seen <= LOOPBACK
        return process.returncode, (tmp_path / "log").read_text()

    return run_command


@pytest.fixture
def train(command):
    """Gives what OpenRLHF has logged for each step."""

    def run_training(*flags):
        status, output = command(*flags)
        assert status == 0, output
        steps = list(map(ast.literal_eval, re.findall(r"Global step \d+: (\{.*\})", output)))
        for step in steps:
            print({name: round(step[name], 4) for name in ("vllm_kl", "is_filter_ratio", "kl", "reward")})
        assert len(steps) == STEPS, output
        return steps

    return run_training


def assert_on_policy(steps):
    """`vllm_kl` is the mean gap of the logprobs, and `is_filter_ratio` the share of tokens with a gap above 0.1."""
    assert max(abs(step["vllm_kl"]) for step in steps) < 0.005
    assert not any(step["is_filter_ratio"] for step in steps)


@pytest.mark.parametrize("ranks", ["1", "2"])
def test_the_manual_s_grpo_recipe_trains_on_shared_gpus(train, ranks):
    (recipe,) = code_of("openrlhf#running-openrlhf", "sh")
    _, _, *flags = shlex.split(recipe.replace("\\\n", " ").replace("reward.py", str(SITE / "reward.py")))
    sizes = ["--actor.num_gpus_per_node", ranks, "--ref.num_gpus_per_node", ranks, "--vllm.tensor_parallel_size", ranks]
    steps = train(*flags, *SMALL, *sizes)
    assert_on_policy(steps)
    assert steps[-1]["kl"] > 0.1  # from the first weights, so an engine that had kept those would show
    assert steps[-1]["reward"] > steps[0]["reward"] + 0.2


def test_ppo_trains_an_agent_on_an_engine_of_two_ranks_with_gpus_of_its_own(train):
    steps = train(*SMALL, *BROADCAST, "--vllm.tensor_parallel_size", "2", "--train.agent_func_path", SITE / "agent.py")
    assert_on_policy(steps)
    assert steps[-1]["kl"] > 0.1 and all("critic_loss" in step for step in steps)
    assert all(step["turns"] > 1 and not step["stop_in_text"] for step in steps)


def test_asynchronous_training_pauses_two_engines_for_its_updates(train):
    """Only the first samples are on-policy. That later ones earn more shows that the updates arrive."""
    flags = "--train.async_enable --train.partial_rollout_enable --vllm.num_engines 2 --algo.kl.init_coef 0"
    flags += " --algo.advantage.estimator group_norm --algo.advantage.is_correction_mode clip"
    steps = train(*SMALL, *BROADCAST, *flags.split(), "--reward.remote_url", SITE / "reward.py")
    assert_on_policy(steps[:1])
    assert steps[-1]["reward"] > steps[0]["reward"] + 0.2


def test_an_engine_that_cannot_start_ends_the_run_with_its_error(command):
    status, output = command(*SMALL, *BROADCAST, "--reward.remote_url", SITE / "reward.py", kv_cache_bytes=1)
    assert status == 1 and re.search("rollout openrlhf: .*raise kv_cache_bytes", output, re.DOTALL), output

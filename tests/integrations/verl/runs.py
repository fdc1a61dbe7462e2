"""Runs verl's own entry point on sums of two digits. Without a GPU, site/machine.py gives verl a CPU platform."""

import ast
import json
import os
import random
import re
import subprocess
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import NamedTuple

import psutil
import torch
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from rollout.cluster.local_ray import kept_local
from rollout.common.environment import temporary_environment

from ... import forking
from ...models import tiny_model
from ...processes import LOOPBACK, addresses, family

SITE = Path(__file__).with_name("site")
ON_GPU = torch.cuda.is_available()
ROLLOUT, ACTOR, MODEL = (f"actor_rollout_ref.{part}" for part in ("rollout", "actor", "model"))
TOOL_CALL = '<tool_call>{"name": "add", "arguments": {"a": 3, "b": 4}}</tool_call>'
SECONDS = 540
LIBRARIES = ["torch.distributed.fsdp", "transformers.models.llama.modeling_llama", "datasets", "peft", "tensordict"]
FORK_SERVERS = {"ray-workers": ([*LIBRARIES, "rollout.actor"], {"OMP_NUM_THREADS": "1"})}
"""verl itself is not among them, since it reads each process's variables as it is imported."""

SMALL_RUN = {
    "algorithm.adv_estimator": "grpo",
    "data.train_batch_size": 4,
    "data.max_prompt_length": 64,
    "data.max_response_length": 20,
    "data.dataloader_num_workers": 0,
    "data.seed": 0,
    f"{ACTOR}.ppo_mini_batch_size": 4,
    f"{ACTOR}.ppo_micro_batch_size_per_gpu": 16,
    f"{ACTOR}.optim.lr": 1e-4,
    f"{ACTOR}.fsdp_config.use_torch_compile": False,
    f"{MODEL}.use_remove_padding": False,  # this and the next, since flash-attn is not installed
    f"+{MODEL}.override_config.attn_implementation": "sdpa",
    f"{ROLLOUT}.n": 8,
    f"{ROLLOUT}.log_prob_micro_batch_size_per_gpu": 16,
    f"{ROLLOUT}.agent.num_workers": 1,
    f"{ROLLOUT}.disable_log_stats": False,
    "reward.num_workers": 1,
    "reward.custom_reward_function.path": SITE / "sums_reward.py",
    "transfer_queue.backend.SimpleStorage.num_data_storage_units": 1,
    "trainer.logger": "[file]",  # the default includes wandb
    "trainer.total_training_steps": 5,
    "trainer.val_before_train": False,
    "ray_kwargs.ray_init.num_cpus": 16,
    "+ray_kwargs.ray_init.include_dashboard": False,
    "+ray_kwargs.ray_init.object_store_memory": 1 << 28,
}
IN_FP32 = {f"{ROLLOUT}.dtype": "float32", f"+{ACTOR}.fsdp_config.mixed_precision.param_dtype": "fp32"}
ONE_RANK = {"trainer.n_gpus_per_node": 1, f"{ROLLOUT}.tensor_model_parallel_size": 1}


def save_policy(folder, seed=0, spare_rows=0):
    """A random model over a few characters. One more token is a whole tool call, and ends a turn."""
    vocabulary = {token: i for i, token in enumerate(["<eos>", "_", TOOL_CALL, *"0123456789+=;"])}
    characters = Tokenizer(models.WordLevel(vocabulary, unk_token="_"))
    characters.pre_tokenizer, characters.decoder = pre_tokenizers.Split(Regex("."), "isolated"), decoders.Fuse()
    template = "{% for m in messages %}{{ m.content }};{% endfor %}{% if add_generation_prompt %}={% endif %}"
    special = {"eos_token": "<eos>", "pad_token": "<eos>"}
    PreTrainedTokenizerFast(tokenizer_object=characters, chat_template=template, **special).save_pretrained(folder)
    sizes = {"vocab_size": len(vocabulary) + spare_rows, "hidden_size": 128, "initializer_range": 0.05}
    model = tiny_model("qwen2", seed, model_type="llama", tie_word_embeddings=False, eos_token_id=0, **sizes)
    model.generation_config.eos_token_id = [0, 2]
    model.save_pretrained(folder)
    return folder


class Run(NamedTuple):
    steps: list[dict]
    """What verl logged at each step."""
    output: str

    def column(self, key):
        return [step[key] for step in self.steps if key in step]

    def engine_stats(self, replica=0):
        """After each update."""
        return [ast.literal_eval(stats) for stats in re.findall(rf"replica {replica}: (\{{.*?\}})", self.output)]


class Verl:
    def __init__(self, python, path, home, forks):
        self._python, self._path, self.home, self._forks = python, path, home, forks

    def train(self, settings, gpus, model=None, command=("verl.trainer.main_ppo",)):
        """`gpus` is how many verl is told of. On a machine with a GPU, they are all its first."""
        rng, data = random.Random(0), self.home / "sums.jsonl"
        data.write_text("\n".join(json.dumps(_problem(rng)) for _ in range(256)))
        given = {
            f"{ROLLOUT}.name": "rollout",
            f"{MODEL}.path": model or save_policy(self.home / "policy"),
            "data.train_files": data,
            "data.val_files": data,
            "data.val_max_samples": 4,
            "trainer.n_gpus_per_node": gpus,
            "+ray_kwargs.ray_init.num_gpus": gpus,
        }
        if ON_GPU:
            first = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
            variables = {"VERL_PLATFORM": "nvidia", "CUDA_VISIBLE_DEVICES": ",".join([first] * gpus)}
            given[f"{ROLLOUT}.gpu_memory_utilization"] = 0.15 if gpus > 1 else 0.05
            if gpus > 1:
                given[f"+{ROLLOUT}.engine_kwargs.rollout.share_gpus_for_tests"] = True
        else:
            fakes = ",".join(f"GPU-{index}" for index in range(gpus))
            variables = {"VERL_PLATFORM": "cpu", "VERL_ENGINE_DEVICE": "cuda", "ROLLOUT_FAKE_GPUS": fakes}
            given["trainer.device"] = "cpu"
        variables |= {"VERL_USE_EXTERNAL_MODULES": "machine", "VERL_FILE_LOGGER_PATH": self.home / "steps.jsonl"}
        arguments = [f"{name}={value}" for name, value in (SMALL_RUN | given | settings).items()]
        output = self.python("-m", *command, *arguments, **variables)
        lines = map(json.loads, (self.home / "steps.jsonl").read_text().splitlines())
        run = Run([line["data"] for line in lines], output)
        names = ("critic/score/mean", "training/rollout_probs_diff_mean", "training/rollout_probs_diff_max")
        for step, (reward, mean, most) in enumerate(zip(*map(run.column, names), strict=True), 1):
            print(f"step {step:2}  reward {reward:.3f}  mean gap {mean:.2e}  largest gap {most:.2e}")
        return run

    def python(self, *arguments, **variables):
        """Returns the output. No process is left behind, and none may have had a socket beyond loopback."""
        variables |= {
            "PYTHONPATH": os.pathsep.join(map(str, [SITE, forking.SITE, *self._path])),
            "PYTHONDONTWRITEBYTECODE": "",
            "PYTHONUNBUFFERED": 1,
            "HF_HUB_OFFLINE": 1,
            "HF_HOME": os.environ.get("HF_HOME") or Path.home() / ".cache/huggingface",
            "HF_DATASETS_CACHE": self.home / "datasets",
            "OMP_WAIT_POLICY": "PASSIVE",
            "RAY_ADDRESS": "local",
            "RAY_DEDUP_LOGS": 0,
            "TESTS_FORK_SERVERS": "",  # the session's run another interpreter
            "TESTS_VERL_HOME": self.home,
        }
        log = self.home / "output.txt"
        with (
            temporary_environment({name: str(value) for name, value in variables.items()}),
            kept_local(),
            forking.fork_servers(self._python, FORK_SERVERS) if self._forks else nullcontext(),
            log.open("w") as file,
        ):
            process = subprocess.Popen([self._python, *arguments], cwd=self.home, stdout=file, stderr=file)
            seen = _watch(process)
        assert process.wait() == 0, log.read_text()[-20_000:]
        assert seen <= LOOPBACK
        return log.read_text()


def _watch(process):
    """Waits for the process, and ends what is left of its family. Returns the addresses that they had."""
    members, seen = set(), set()
    try:
        for _ in range(SECONDS // 3):
            with suppress(psutil.NoSuchProcess):
                members.update(family(process.pid))
            seen |= addresses(members)
            with suppress(subprocess.TimeoutExpired):
                process.wait(3)
                break
    finally:
        for member in members:
            with suppress(psutil.NoSuchProcess):
                member.kill()
    return seen


def _problem(rng):
    a, b = rng.randint(1, 9), rng.randint(1, 9)
    prompt = [{"role": "user", "content": f"What is {a} + {b}?"}]
    return {"data_source": "sums", "prompt": prompt, "reward_model": {"ground_truth": str(a + b)}}

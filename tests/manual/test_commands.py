"""Runs the manual's shell commands. Most benchmarks get small shapes and workloads, and no time is judged."""

import gc
import json
import os
import re
import shutil
import sys
from pathlib import Path

import pytest
import ray
import torch

import rollout
from rollout.common.environment import temporary_environment

from ..byte_tokenizer import byte_tokenizer
from ..models import assert_matches_oracle, fixed, random_prompts, tiny_model
from ..processes import PATH, ROOT, run_program
from .pages import PAGES, code_of, prose_of

ON_GPU = torch.cuda.is_available()
INLINE = [command for page in PAGES for command in re.findall(r"`(python [^`]+)`", prose_of(page))]
BLOCKS = [block for page in PAGES for block in code_of(page, "sh")]
BENCHMARKS = [command for command in BLOCKS + INLINE if "benchmarks/" in command]
WORKLOADS = list(json.loads((ROOT / "benchmarks/workloads.json").read_text()))
NEEDS_CUDA = re.compile(r"--profile|alignment\.py|tilings\.py|updates\.py")
PLACEHOLDERS = {
    "SHAPE": "qwen2.5-1.5b",
    "COLUMNS DEPTH": "256 256 --rows 4",
    "EXPERTS CHOSEN HIDDEN WIDTH": "8 2 256 256 --rows 4",
    "fp8_divergence.py": "fp8_divergence.py --length 128",
    "fp8_training.py": "fp8_training.py --steps 2 --seeds 0",
    "speculation_cost.py": "speculation_cost.py --pairs 2",
    "speculation_text.py": "speculation_text.py --model HuggingFaceTB/SmolLM2-135M-Instruct --prompts 1 --tokens 12",
    "mtp_wiring.py tiny-mtp": "mtp_wiring.py tiny-mtp --steps 60",
}
SMALL = {
    "hidden_size": 64,
    "intermediate_size": 128,
    "moe_intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 1,
    "num_key_value_heads": 1,
    "head_dim": 64,
}
REPORTS = {
    "cpu": r"^equal lengths: transformers .* [\d.]+ times as fast$",
    "fp8_divergence": r'^{"context": 128, "format": "fp8 both", "perplexity": [\d.]+, "kl": 0\.\d*[1-9]',
    "fp8_training": r'^{"arm": "fp8-aligned", "seed": 0, "rewards": \[[\d.]+, [\d.]+\], "gaps": ',
    "loading": r"^[\d.]+ times as fast$",
    "mtp_wiring": r'^{"engine": "rollout", "drafts": \d+, "acceptance": 0\.[5-9]',
    "speculation_cost": r'^{"batch": "long prompts", "drafts": \d+, "accepted": \d+, "ratio": [\d.]+, "error": ',
    "speculation_replay": r'"workload": "reasoning", "replayed_at": 3.0, .*"same_tokens": true',
    "speculation_text": r'^{"task": "code_edits", "drafter": "Hugging.*"same_tokens": true, .*"acceptance": 1.0',
    "routing": r"^64 prompts per replica, one max_tokens for all: \+[\d.]+%",
    "tilings": r"^4 rows: cuBLAS [\d.]+ us, chosen [\d.]+ us",
    "expert_tilings": r"^4 rows, down: [\d.]+ us",
}
"""The last line of each script that does not print JSON about a shape."""


def script_of(command):
    return re.search(r"benchmarks/(\w+)\.py", command)[1]


def marks_of(command):
    """The routing benchmark is only a simulation, and takes seconds."""
    slow = [] if script_of(command) == "routing" else [pytest.mark.slow]
    return [*slow, pytest.mark.gpu] if NEEDS_CUDA.search(command) else slow


def test_the_readme_s_commands_start_the_demo_and_the_tests():
    """A dry run, since the demo has tests of its own, and these are the tests."""
    (commands,) = code_of("README", "sh")
    commands += "\n".join(re.findall(r"`(make [^`]+)`", prose_of("README")))
    assert all(line.startswith("make ") for line in commands.splitlines())
    planned = run_program("bash", "-ec", commands, MAKEFLAGS="--dry-run --always-make")
    assert re.search(r"pip install.*python examples/grpo\.py.*bin/pytest.*grpo\.py --no-update", planned, re.DOTALL)


@pytest.mark.slow
@pytest.mark.skipif(ON_GPU, reason="needs a machine whose only GPUs are fake")
def test_gpus_that_are_hidden_from_ray_can_be_named(model, folder):
    """The Ray is a local one, since `ray start` listens on every interface."""
    (command,) = code_of("deployment", "sh")
    mask = re.match(r"CUDA_VISIBLE_DEVICES=(\S+) ray start", command)[1]
    fakes = ",".join(f"GPU-{index}" for index in range(8))
    variables = {"CUDA_VISIBLE_DEVICES": mask, "ROLLOUT_FAKE_GPUS": fakes, "PYTHONPATH": PATH}
    with temporary_environment(variables):
        rollout.start_local_ray(num_cpus=2, num_gpus=4, object_store_memory=1 << 28)
        try:
            given = ray.get(ray.remote(num_gpus=4)(lambda: ray.get_gpu_ids()).remote())
            assert sorted(map(int, given)) == [0, 1, 2, 3]
            with rollout.RolloutPool(folder, devices=[4, 7], max_model_len=32) as pool:
                assert [worker.uuid for worker in pool.workers()] == ["GPU-4", "GPU-7"]
                assert_matches_oracle(model, pool.generate(random_prompts(9, 4), fixed(4)))
        finally:
            ray.shutdown()


@pytest.fixture
def clone(tmp_path):
    """The benchmarks with short workloads, and a tiny model under the name of the one that they would download."""
    for folder in ("benchmarks", "examples"):
        shutil.copytree(ROOT / folder, tmp_path / folder)
    (tmp_path / "docs").mkdir()
    groups = [{"prompt_len": 20, "output_lens": [3, 5]}]
    workloads = dict.fromkeys(WORKLOADS, groups) | {
        "agent": [{"prompt_len": 20, "turns": [[[3, 9], [2, 0]], [[4, 0]]]}]
    }
    (tmp_path / "benchmarks/workloads.json").write_text(json.dumps(workloads))
    tiny_model("llama", vocab_size=49152).save_pretrained(tmp_path / "HuggingFaceTB/SmolLM2-135M-Instruct")
    tokenizer = byte_tokenizer()
    tokenizer.chat_template = "{{ messages[0].content }}"
    tokenizer.save_pretrained(tmp_path / "HuggingFaceTB/SmolLM2-135M-Instruct")
    return tmp_path


def shrink_shapes(clone):
    for file in clone.glob("benchmarks/shapes/*/config.json"):
        config = json.loads(file.read_text())
        config.get("text_config", config).update(SMALL)
        file.write_text(json.dumps(config))


def run_in(clone, command):
    """All but the lines for vLLM, which the tests do not install."""
    command = re.sub(r".*--engine vllm.*", "", command)
    for placeholder, value in PLACEHOLDERS.items():
        command = command.replace(placeholder, value)
    command = re.sub(r"--kv-cache-bytes \d+", f"--kv-cache-bytes {1 << 26}", command)
    variables = {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}", "HF_HUB_OFFLINE": "1"}
    if ON_GPU:
        gc.collect()
        torch.cuda.empty_cache()  # the benchmarks ask for nearly the whole GPU
    else:
        variables["ROLLOUT_FAKE_GPUS"] = "GPU-0"
    return run_program("bash", "-eo", "pipefail", "-c", command, cwd=clone, **variables)


@pytest.mark.parametrize("command", [pytest.param(line, marks=marks_of(line)) for line in BENCHMARKS], ids=script_of)
def test_a_benchmark_reports_what_was_asked(clone, command):
    if "staged" not in command:
        shrink_shapes(clone)
    elif torch.cuda.mem_get_info()[1] < 75 << 30:
        pytest.skip("needs 80 GB, since a small model's samples would end before the updates do")
    output = run_in(clone, command)
    for image in re.findall(r"\S+\.png", command):
        assert (clone / image).read_bytes().startswith(b"\x89PNG")
    if (script := script_of(command)) in REPORTS:
        assert re.search(REPORTS[script], output, re.MULTILINE), output
        return
    rows = [json.loads(line) for line in output.splitlines() if line.startswith("{")]
    reported = {word for row in rows for word in f"{row['shape']} {row.get('part') or row['workload']}".split()}
    arguments = " ".join(re.findall(rf"(?:{script}\.py|for shape in) ([^#;\n]*)", command))
    asked = set(re.sub(r"--(output|engine|kv-cache-bytes|speculation|repeats) \S+|--\S+|\$\w+", "", arguments).split())
    if script == "throughput" and "--workloads" not in command:
        asked |= set(WORKLOADS)
    assert asked and asked <= reported, output

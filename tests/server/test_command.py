"""`rollout serve`, as a process."""

import contextlib
import shlex
import signal
import socket
import sys
from pathlib import Path

import pytest
import ray
import requests
import torch

from rollout.__main__ import _parse, main
from rollout.common.deadline import in_thread
from rollout.server.command import run

from ..byte_tokenizer import byte_tokenizer
from ..clusters import wait_until_nothing_is_held
from ..fp8 import BOTH, with_fp8
from ..manual.pages import code_of
from ..models import oracle_logprobs
from ..processes import LOOPBACK, addresses, family, free_port, python, wait_until_gone
from ..waiting import wait_for
from .control.policies import policy, weights_of
from .control.trainers import GlooTrainer, call, get, metric

PROMPT = [5, 6, 7, 8]


def url_of(process):
    line = next(line for line in process.stdout if line.startswith("Serving "))
    return line.split()[-1]


def complete(url, tokens):
    body = {"prompt": PROMPT, "max_tokens": tokens, "ignore_eos": True, "logprobs": 0, "return_token_ids": True}
    return call(url, "/v1/completions", body)["choices"][0]


@pytest.mark.slow
def test_the_manual_s_command_serves_a_trainer_until_sigterm(tmp_path):
    (command,) = code_of("server-control", "sh")
    _, _, name, *flags = shlex.split(command.replace("\\\n", ""))
    policy(0).save_pretrained(tmp_path / name)
    byte_tokenizer().save_pretrained(tmp_path / name)
    (tmp_path / "checkpoints").mkdir()
    small = [
        "--port=0",
        "--dtype",
        "float32",
        "--kv_cache_memory_bytes",
        "4M",
        "--max-model-len",
        "1K",
        "--enforce-eager",
    ]
    with python("-m", "rollout", "serve", name, *flags, *small, cwd=tmp_path, CUDA_VISIBLE_DEVICES="") as process:
        config = get(url := url_of(process), "/server_info?config_format=json")["vllm_config"]
        assert (config["model_config"]["served_model_name"], config["model_config"]["max_model_len"]) == (name, 1024)
        assert config["parallel_config"]["data_parallel_size"] == 2
        with contextlib.closing(GlooTrainer()) as trainer:
            trainer.connect(url, packed=True)
            trainer.update(weights_of(1))
            choice = complete(url, 3)
            expected = oracle_logprobs(policy(1), PROMPT + choice["token_ids"])[-3:]
            assert choice["logprobs"]["token_logprobs"] == pytest.approx(list(map(float, expected)), abs=1e-4)

            running = in_thread(complete, url, 1000)
            wait_for(lambda: metric(url, "vllm:num_requests_running"))
            call(url, "/pause?mode=keep")
            call(url, "/start_weight_update")
            members = family(process.pid)
            assert addresses(members) <= LOOPBACK
            process.send_signal(signal.SIGTERM)
            assert process.wait(60) == 0 and running.result()["finish_reason"] == "abort"
        wait_until_gone(*(member.pid for member in members))


@pytest.mark.slow
def test_vllm_s_flags_turn_on_fp8(model, folder):
    flags = ["--port", 0, "--devices", "cpu", "--max-model-len", 64, "--quantization", "fp8", "--kv-cache-dtype", "fp8"]
    flags += ["--speculation", "ngram"]
    with python("-m", "rollout", "serve", folder, *flags) as process:
        body = {"prompt": PROMPT, "max_tokens": 3, "seed": 0, "logprobs": 0, "return_token_ids": True}
        (choice,) = call(url_of(process), "/v1/completions", body | {"ignore_eos": True})["choices"]
        process.send_signal(signal.SIGTERM)
        assert process.wait(60) == 0
    expected = oracle_logprobs(with_fp8(model, **BOTH), PROMPT + choice["token_ids"])[-3:]
    assert choice["logprobs"]["token_logprobs"] == pytest.approx(list(map(float, expected)), abs=1e-4)


@pytest.mark.slow
def test_sigterm_during_the_start_leaves_nothing(folder):
    with python("-m", "rollout", "serve", folder, "--port", "0", "--devices", "cpu") as process:
        wait_for(lambda: any(Path(f"/proc/{each.pid}/comm").read_text() == "raylet\n" for each in family(process.pid)))
        members = family(process.pid)
        process.send_signal(signal.SIGTERM)
        assert process.wait(60) == 0
        wait_until_gone(*(member.pid for member in members))


@pytest.mark.slow
@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine whose only GPUs are fake")
def test_each_replica_reserves_its_gpus_until_the_end(cluster, folder):
    flags, variables = ["--port", 0, "-tp", 2, "-dp", 2], {"RAY_ADDRESS": cluster.address, "VLLM_API_KEY": "secret"}
    with python("-m", "rollout", "serve", folder, *flags, "--max-model-len", 64, **variables) as process:
        route = f"{url_of(process)}/get_world_size"
        assert requests.get(route).status_code == 401
        assert requests.get(route, headers={"Authorization": "Bearer secret"}).json() == {"world_size": 4}
        assert not ray.available_resources().get("GPU")
        process.send_signal(signal.SIGINT)
        assert process.wait(60) == 0
    wait_until_nothing_is_held()


@pytest.mark.parametrize(
    "flags",
    [
        "--max-model-len lots",
        "--logprobs-mode raw_logprobs",
        """--weight-transfer-config '{"backend": "ipc"}'""",
        "--hf-overrides [",
        "--quantization awq",
        "--kv-cache-dtype fp8_e5m2",
        "--enable-lora",
        "--tool-call-parser mistral",
        "--tool-call-parser hermes --response-template none",
        "--reasoning-parser granite",
        "--no-enable-prefix-caching",
    ],
)
def test_a_flag_that_cannot_be_honoured_is_a_usage_error(flags, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["rollout", "serve", "model", *shlex.split(flags)])
    with pytest.raises(SystemExit) as exited:
        main()
    assert exited.value.code == 2 and flags.split()[0] in capsys.readouterr().err.splitlines()[-1]


def test_vllm_s_parsers_become_the_server_s_options():
    flags = _parse(["serve", "model", "--tool-call-parser", "qwen3_coder", "--reasoning-parser", "qwen3"])
    assert (flags["response_template"], flags["reasoning_parser"]) == ("qwen3_xml", "qwen3")


@pytest.mark.slow
def test_sigterm_ends_the_requests_of_an_app_that_mounts_the_routes():
    url = f"http://127.0.0.1:{(port := free_port())}"

    def listens():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    with python("examples/serve.py", "--tiny", "--port", port, HF_HUB_OFFLINE="1") as process:
        wait_for(lambda: process.poll() is not None or listens())
        body = {"prompt": PROMPT, "n": 10_000, "max_tokens": None, "ignore_eos": True}
        running = in_thread(call, url, "/v1/completions", body)
        wait_for(lambda: metric(url, "vllm:num_requests_running"))
        members = family(process.pid)
        process.terminate()
        assert running.result()["choices"][-1]["finish_reason"] == "abort"
        wait_until_gone(*(member.pid for member in members))


def test_mistakes_show_before_the_model_is_loaded(capsys):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        for flags, message in (
            ({"host": "0.0.0.0"}, "api_key"),
            ({"port": taken.getsockname()[1]}, "cannot listen"),
            ({"dtype": "int8"}, "unknown dtype"),
            ({"devices": ["cpu"], "data_parallel_size": 2}, "need 2 devices"),
        ):
            assert run("absent", **{"host": "127.0.0.1", "port": 0, "tensor_parallel_size": 1} | flags) == 1
            assert message in capsys.readouterr().err

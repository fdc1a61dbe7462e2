import sys
from pathlib import Path

import pytest
import requests
from prometheus_client.parser import text_string_to_metric_families
from trl.generation.async_vllm_client import AsyncVLLMClient

import rollout
from rollout.server import create_app, serve

from ...models import fixed, random_prompts
from ...processes import run_program
from .trainers import Refused, call, get, metric


def test_trl_s_client_reads_the_server_and_pauses_it(serving):
    client = AsyncVLLMClient(url := serving(return_sampling_mask=True))
    info = client.get_server_info()
    assert info["model_config"]["logprobs_mode"] == "processed_logprobs"
    assert info["model_config"]["return_sampling_mask"] and info["weight_transfer_config"] == {"backend": "nccl"}
    assert info["lora_config"] is None and info["parallel_config"]["data_parallel_size"] == 1
    assert (client.get_dtype(), client.get_world_size()) == ("torch.float32", 1)
    assert tuple(map(int, get(url, "/version")["version"].split("."))) >= (0, 28)
    client.pause()
    assert get(url, "/is_paused")["is_paused"]
    client.resume()
    assert not get(url, "/is_paused")["is_paused"]


def test_the_metrics_are_the_engine_s_statistics(engine, serving):
    url = serving(model_name=(name := 'a "name"} 1\nfake{'))
    engine.generate(random_prompts(9, 4), fixed(3))
    assert metric(url, "vllm:generation_tokens_total") == metric(url, "rollout_generated_tokens") == 6
    for idle in ("kv_cache_usage_perc", "num_requests_waiting", "num_requests_running", "num_preemptions_total"):
        assert metric(url, f"vllm:{idle}") == 0
    families = text_string_to_metric_families(requests.get(f"{url}/metrics").text)
    samples = {sample.name: sample for family in families for sample in family.samples}
    assert {sample.labels["model_name"] for sample in samples.values()} == {name}
    assert samples["vllm:cache_config_info"].labels["kv_cache_size_tokens"] == str(engine.stats()["kv_capacity_tokens"])


def test_an_embedded_server_only_describes_itself(engine):
    with serve(engine) as server:
        assert get(server.url, "/server_info?config_format=json")["vllm_config"]["weight_transfer_config"] is None
        assert get(server.url, "/version") and metric(server.url, "rollout_replicas") == 1
        for route in ("pause", "sleep", "reset_prefix_cache", "update_weights", "update_weights_from_disk"):
            with pytest.raises(Refused, match="404"):
                call(server.url, f"/{route}")


@pytest.mark.slow
def test_schemathesis_finds_no_server_error(serving, connect, tmp_path):
    """It must not make up a trainer's address, so a real trainer connects. A pause would hold its generation up."""
    (root := tmp_path / "root").mkdir()
    connect(url := serving(checkpoint_root=root, control_timeout=3))
    left_out = "init_weight_transfer_engine|completions|generate|tokenize"
    command = [Path(sys.executable).with_name("schemathesis"), "run", f"{url}/openapi.json"]
    options = ["--checks", "not_a_server_error", "--exclude-path-regex", left_out, "--max-examples", 50, "--seed", 0]
    print(run_program(*command, *options, "--suppress-health-check", "all", "--no-color", cwd=tmp_path))
    assert get(url, "/get_world_size") == {"world_size": 1}


def test_bad_options_are_named(engine, tmp_path):
    for options, message in (
        ({"control": "yes"}, "control must be True or False"),
        ({"checkpoint_root": tmp_path}, "need control=True"),
        ({"control": True, "checkpoint_root": tmp_path / "absent"}, "a folder that exists"),
        ({"control": True, "trainer_vllm_version": 0.3}, "must be a string"),
        ({"control": True, "trainer_vllm_version": "1.0.0"}, "only the packed layouts up to vLLM 0.36"),
    ):
        with pytest.raises(rollout.ConfigError, match=message):
            create_app(engine, **options)

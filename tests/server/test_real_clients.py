"""The clients that agent harnesses and trainers bring, against a model that reasons and calls a tool."""

import asyncio
import json
import sys
import venv

import agents
import openai
import pytest
from trl.generation import vllm_client

import rollout
from rollout.server import serve

from ..installation.conftest import run
from ..models import fixed, random_prompts
from ..processes import ROOT
from .policy import ADD, QUESTION, RESULT, THOUGHT, save_policy

ANSWER = RESULT[-1]["content"]


@pytest.fixture(scope="module")
def policy(tmp_path_factory):
    save_policy(folder := tmp_path_factory.mktemp("policy"))
    return folder


@pytest.fixture(scope="module")
def engine(policy):
    with rollout.Engine(policy, device="cpu", kv_cache_bytes=1 << 24) as engine:
        yield engine


@pytest.mark.parametrize("stream", [False, True])
def test_the_openai_client_runs_a_tool_loop(client, stream):
    def ask(messages):
        call = {"model": "policy", "messages": messages, "tools": [ADD], "temperature": 0, "max_tokens": 80}
        if not stream:
            return client.openai.chat.completions.create(**call).choices[0]
        with client.openai.chat.completions.stream(**call) as events:
            return events.get_final_completion().choices[0]

    first = ask(QUESTION)
    (call,) = first.message.tool_calls
    assert (first.finish_reason, first.message.reasoning, first.message.reasoning_content) == (
        "tool_calls",
        THOUGHT,
        THOUGHT,
    )
    assert (call.function.name, json.loads(call.function.arguments)) == ("add", {"a": 3, "b": 4})
    second = ask([*QUESTION, first.message.model_dump(), {"role": "tool", "tool_call_id": call.id, "content": "7"}])
    assert (second.finish_reason, second.message.content, second.message.tool_calls) == ("stop", ANSWER, None)


def test_with_tool_choice_none_a_call_is_content(client):
    body = {"messages": QUESTION, "tools": [ADD], "tool_choice": "none", "temperature": 0, "include_reasoning": False}
    (choice,) = client.ask("/v1/chat/completions", body)["choices"]
    content = '<tool_call>\n{"name": "add", "arguments": {"a": 3, "b": 4}}\n</tool_call>'
    assert choice["message"] == {"role": "assistant", "content": content}


@pytest.mark.parametrize("stream", [False, True])
def test_the_agents_sdk_completes_a_tool_loop(client, stream):
    agents.set_tracing_disabled(True)
    calls = []

    @agents.function_tool
    def add(a: int, b: int) -> int:
        calls.append((a, b))
        return a + b

    async def run_agent():
        async with openai.AsyncOpenAI(base_url=f"{client.url}/v1", api_key="none", max_retries=0) as connection:
            settings = agents.ModelSettings(
                temperature=0, parallel_tool_calls=True, store=False, metadata={"a": "b"}, reasoning={"effort": "low"}
            )
            model = agents.OpenAIChatCompletionsModel("policy", connection)
            agent = agents.Agent("adder", model=model, tools=[add], model_settings=settings)
            if not stream:
                return await agents.Runner.run(agent, QUESTION[0]["content"])
            async for _ in (result := agents.Runner.run_streamed(agent, QUESTION[0]["content"])).stream_events():
                pass
            return result

    assert asyncio.run(run_agent()).final_output == ANSWER and calls == [(3, 4)]


def test_trl_s_client_generates_and_scores(engine, monkeypatch):
    """It wants vLLM installed, but uses it only to send weights."""
    monkeypatch.setattr(vllm_client, "is_vllm_available", lambda: True)
    prompts, settings = random_prompts(9, 4), {"n": 2, "temperature": 2.0, "top_k": 5}
    outputs = engine.generate(prompts, fixed(6, return_kept_ids=True, **settings))
    samples = [sample for output in outputs for sample in output.outputs]
    settings |= {"max_tokens": 6, "generation_kwargs": {"seed": 0, "ignore_eos": True}}
    with serve(engine, return_sampling_mask=True) as server:
        trl = vllm_client.VLLMClient(server_port=int(server.url.rpartition(":")[2]))
        for mask, new_vllm in [(False, False), (True, False), (True, True)]:
            monkeypatch.setattr(vllm_client, "_HAS_GENERATE_LOGPROBS", new_vllm)
            result = trl.generate(prompts, return_sampling_mask=mask, **settings)
            assert result["prompt_ids"] == prompts
            assert result["completion_ids"] == [sample.token_ids for sample in samples]
            for logprobs, sample in zip(result["logprobs"], samples, strict=True):
                assert [value for (value,) in logprobs] == pytest.approx(sample.sampler_logprobs, abs=1e-4)
        assert result["sampling_mask"] == [sample.kept_ids for sample in samples]

        (output,) = engine.generate([QUESTION], {"temperature": 0}, chat_template_kwargs={"tools": [ADD]})
        result = trl.chat([QUESTION], tools=[ADD], temperature=0, max_tokens=80)
        assert result["prompt_ids"] == [output.prompt_token_ids]
        assert result["completion_ids"] == [output.outputs[0].token_ids]

        result = trl.get_sequence_logprobs(prompts[:1], [4], top_logprobs=3, temperature=2.0)
        (scores,), ((ids, _),) = engine.score(prompts[:1], temperature=2.0), engine.score_top_k(prompts[:1], 3)
        assert [value for (value,) in result["actual_logprobs"][0]] == pytest.approx(scores[3:], abs=1e-4)
        assert result["logprob_token_ids"] == [ids[3:].tolist()]


@pytest.mark.install
def test_verifiers_client_generates(engine, policy, tmp_path):
    """It has an environment of its own, since it needs an older `openai`."""
    venv.create(tmp_path, symlinks=True)
    python = tmp_path / "bin" / "python"
    run(sys.executable, "-m", "pip", "--python", python, "install", "--no-compile", "verifiers==0.4.0", cwd=tmp_path)
    with serve(engine, api_key="secret") as server:
        script, variables = ROOT / "tests/server/verifiers_turn.py", {"HF_HUB_OFFLINE": "1", "POLICY_KEY": "secret"}
        printed = run(python, "-P", script, server.url, policy, cwd=tmp_path, HOME=str(tmp_path), **variables)
    turn = json.loads(printed.splitlines()[-1])
    (output,) = engine.generate([QUESTION], fixed(8, ignore_eos=False))
    assert (turn["prompt_ids"], turn["completion_ids"]) == (output.prompt_token_ids, output.outputs[0].token_ids)
    assert turn["completion_logprobs"] == pytest.approx(output.outputs[0].sampler_logprobs, abs=1e-4)

"""Outputs and episodes as padded tensors."""

import dataclasses

import numpy as np
import pytest
import torch

from rollout import Engine, InvalidRequestError, episodes_to_tensors, to_tensors
from rollout.engine import limits

from ..models import fixed, oracle_routes, random_prompts

PROMPT, OTHER, TOOL = random_prompts(20, 9, 5)
EXTRAS = {"top_logprobs": 3, "top_p": 0.5, "return_kept_ids": True, "return_routed_experts": True}


@pytest.fixture(scope="module")
def model(checkpoint):
    return checkpoint("qwen3_moe")[0]


@pytest.fixture(scope="module")
def engine(checkpoint):
    with Engine(checkpoint("qwen3_moe")[1], device="cpu", max_num_seqs=4, kv_cache_bytes=1 << 22) as engine:
        yield engine


def play(engine, prompt, *lengths):
    turns = []
    for length in lengths:
        turns += engine.generate([prompt], fixed(length, **EXTRAS))
        prompt = prompt + turns[-1].outputs[0].token_ids + TOOL
    return turns


def test_top_logprobs_and_kept_ids_lie_in_the_columns_of_their_tokens(engine, device):
    outputs = engine.generate([PROMPT, OTHER], [fixed(4, n=2, **EXTRAS), fixed(6, **EXTRAS | {"top_logprobs": 2})])
    batch = to_tensors(outputs, device=device)
    assert {tensor.device.type for tensor in batch.values()} == {device}
    assert batch["top_ids"].shape == batch["top_logprobs"].shape == (3, 24, 3)
    for row, sample in enumerate(sample for output in outputs for sample in output.outputs):
        sampled = batch["completion_mask"][row].bool()
        ids, values, kept = (batch[name][row, sampled].tolist() for name in ("top_ids", "top_logprobs", "kept_ids"))
        for at, top in enumerate(sample.top_logprobs):
            assert list(zip(ids[at], values[at], strict=True)) == [*top.items(), *[(-1, 0)] * (3 - len(top))]
            assert kept[at] == sample.kept_ids[at] + [-1] * (len(kept[at]) - len(sample.kept_ids[at]))
        for name, padding in (("top_ids", -1), ("top_logprobs", 0), ("kept_ids", -1)):
            assert (batch[name][row, ~sampled] == padding).all()
    assert not {"top_ids", "top_logprobs", "kept_ids"} & set(to_tensors(outputs + engine.generate([OTHER], fixed(1))))


def test_given_group_ids_go_to_all_rows_of_their_output(engine):
    outputs = engine.generate([PROMPT, OTHER, PROMPT], [fixed(1, n=2), fixed(1), fixed(1)])
    for given in ([7, 7, -1], np.array([7, 7, -1]), torch.tensor([7, 7, -1]), iter([7, 7, -1])):
        assert to_tensors(iter(outputs), group_ids=given)["group_ids"].tolist() == [7, 7, 7, -1]


def test_an_episode_is_one_row_that_is_masked_to_its_sampled_tokens(engine, model):
    episodes = [play(engine, PROMPT, 3, 4, 2), play(engine, OTHER, 5), play(engine, PROMPT, 1, 1)]
    batch = episodes_to_tensors(episodes, pad_token_id=1)
    assert set(batch) == {*to_tensors(episodes[0]), "episode_ids"}
    assert (batch["episode_ids"].tolist(), batch["group_ids"].tolist()) == ([0, 1, 2], [0, 1, 0])
    assert batch["completion_mask"][0].tolist() == [0] * 20 + [1] * 3 + [0] * 5 + [1] * 4 + [0] * 5 + [1] * 2
    with torch.no_grad():
        logprobs = model(batch["input_ids"]).logits[:, :-1].log_softmax(-1)
    mask = batch["completion_mask"][:, 1:, None]
    for ids, name in ((batch["input_ids"][..., None], "logprobs"), (batch["top_ids"].clamp(min=0), "top_logprobs")):
        expected = logprobs.gather(-1, ids[:, 1:]) * mask
        torch.testing.assert_close(batch[name][:, 1:].view_as(expected), expected, rtol=0, atol=1e-4)
    assert torch.equal((batch["kept_ids"] == batch["input_ids"][..., None]).sum(-1), batch["completion_mask"])
    for row, (*_, last) in enumerate(episodes):
        ids = last.prompt_token_ids + last.outputs[0].token_ids
        assert batch["input_ids"][row].tolist() == ids + [1] * (39 - len(ids))
        assert batch["attention_mask"][row].sum() == len(ids)
        np.testing.assert_array_equal(batch["routed_experts"][row, : len(ids) - 1], oracle_routes(model, ids[:-1]))
        assert (batch["routed_experts"][row, len(ids) - 1 :] == -1).all()
    assert episodes_to_tensors([])["input_ids"].shape == (0, 0)


def test_a_turn_that_does_not_extend_the_last_starts_another_row(engine):
    first = play(engine, PROMPT, 3, 4)
    trimmed = play(engine, first[1].prompt_token_ids + first[1].outputs[0].token_ids[:-1], 2, 1)
    extending = play(engine, trimmed[1].prompt_token_ids + trimmed[1].outputs[0].token_ids, 5)
    batch = episodes_to_tensors([first + trimmed, extending], group_ids=[4, 2])
    assert (batch["episode_ids"].tolist(), batch["group_ids"].tolist()) == ([0, 0, 1], [4, 4, 2])
    assert batch["completion_mask"].sum(1).tolist() == [7, 3, 5]


def test_earlier_turns_keep_their_routes_and_an_empty_turn_adds_no_sampled_token(engine):
    first, second, third = play(engine, PROMPT, 3, 4, 1)
    second.outputs[0].routed_experts[:] = 11
    empty = {name: [] for name, value in vars(third.outputs[0]).items() if isinstance(value, list)}
    third.outputs[0] = dataclasses.replace(third.outputs[0], **empty, routed_experts=np.zeros((0, 2, 3), np.int16))
    batch = episodes_to_tensors([[first, second, third]])
    (routes,) = batch["routed_experts"]
    np.testing.assert_array_equal(routes[:22], first.outputs[0].routed_experts)
    assert (routes[22:31] == 11).all() and (routes[31:] == -1).all()
    assert (batch["completion_mask"].sum(), batch["attention_mask"].sum()) == (7, 37)


def test_bad_input_is_refused_by_name(engine, monkeypatch):
    one, two = engine.generate([PROMPT, PROMPT], [fixed(1, **EXTRAS), fixed(1, n=2)])
    for function, values, options, message in [
        (to_tensors, [one, two], {"group_ids": [0, 1, 1]}, "2 outputs, but 3 group_ids"),
        (to_tensors, [one], {"group_ids": ["a"]}, "a group id must be an integer"),
        (to_tensors, [one], {"group_ids": torch.tensor(0)}, "group_ids must be a list"),
        (to_tensors, [[one]], {}, "output 0 is a list"),
        (to_tensors, None, {}, "outputs must be a list"),
        (episodes_to_tensors, [one], {}, "episode 0 must be a list, not a RequestOutput"),
        (episodes_to_tensors, [[one], []], {}, "episode 1 has no turns"),
        (episodes_to_tensors, [[one, two]], {}, "episode 0: turn 1 has 2 samples"),
        (episodes_to_tensors, [one.outputs], {}, "episode 0: turn 0 is a Completion"),
        (episodes_to_tensors, [[one, one]], {"group_ids": [0, 0]}, "1 episodes, but 2 group_ids"),
        (episodes_to_tensors, [[one]], {"pad_token_id": None}, "pad_token_id"),
    ]:
        with pytest.raises(InvalidRequestError, match=message):
            function(values, **options)
    monkeypatch.setattr(limits, "MAX_CANDIDATE_BYTES", 700)
    with pytest.raises(InvalidRequestError, match=r"padded to \[1, 21, 3\], top_logprobs would take"):
        to_tensors(one)

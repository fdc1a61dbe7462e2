import pickle

import numpy as np
import pytest

from rollout import Engine, InvalidRequestError, to_tensors

from ...models import SMOL, assert_routes_match, cache_bytes, fixed, oracle_routes, random_prompts, tiny_model
from ...waiting import under_way

(PROMPT,) = random_prompts(20)


def routed(tokens, **settings):
    return fixed(tokens, return_routed_experts=True, **settings)


@pytest.mark.parametrize("family", ["qwen3_moe", "mixtral", "qwen3_5_moe"])
def test_routes_are_the_trainer_s_through_chunking_preemption_and_cache_hits(checkpoint, family, device, several_steps):
    model, folder = checkpoint(family)
    prompts = random_prompts(1, 16, 17, 150)
    size = cache_bytes(model.config, 280, states=4)
    with Engine(folder, device=device, max_prefill_tokens=37, kv_cache_bytes=size, speculation=None) as engine:
        (unasked,) = engine.generate(prompts[-1:], fixed(1))
        cached = engine.generate(prompts[-1:], routed(1))
        assert engine.stats()["cached_tokens"] == 144
        outputs = engine.generate(prompts, routed(45, n=3, stop_token_ids=range(310, 320)))
        assert engine.stats()["preemptions"] > 0
    assert unasked.outputs[0].routed_experts is None
    assert {sample.finish_reason for output in outputs for sample in output.outputs} == {"stop", "length"}
    assert_routes_match(model, cached + pickle.loads(pickle.dumps(outputs)))


@pytest.fixture
def changing(checkpoint, device):
    """An engine, the model that it has, and one to update it to."""
    old, folder = checkpoint("mixtral")
    with Engine(folder, device=device, max_num_seqs=4, kv_cache_bytes=1 << 22) as engine:
        yield engine, old, tiny_model("mixtral", seed=1)


def test_a_resumed_sample_keeps_the_routes_that_it_was_sampled_with(changing):
    engine, old, new = changing
    future = under_way(engine, PROMPT, routed(900))
    engine.update_weights(new, running="abort")
    begun = future.result()
    assert_routes_match(old, [begun])
    begun.params = routed(len(begun.outputs[0].token_ids) + 5)
    (sample,) = engine.resume(begun).result().outputs
    np.testing.assert_array_equal(sample.routed_experts[:-5], begun.outputs[0].routed_experts)
    np.testing.assert_array_equal(sample.routed_experts[-5:], oracle_routes(new, PROMPT + sample.token_ids[:-1])[-5:])


def test_tokens_keep_their_routes_through_an_update_and_a_sleep(changing):
    engine, old, new = changing
    future = under_way(engine, PROMPT, routed(700))
    engine.sleep(running="keep")
    engine.update_weights(new, running="keep")
    engine.wake_up()
    (sample,) = future.result().outputs
    ids, turn = PROMPT + sample.token_ids[:-1], len(PROMPT) + sample.weight_versions.index(1) - 1
    np.testing.assert_array_equal(sample.routed_experts[:turn], oracle_routes(old, ids[:turn]))
    # The tokens depend on when the sleep came, and hundreds of them would now and then hold a near-tie.
    np.testing.assert_array_equal(sample.routed_experts[turn:][:20], oracle_routes(new, ids)[turn:][:20])
    assert len(sample.routed_experts) == len(ids)


def test_routes_end_where_a_stop_string_does(tmp_path, several_steps):
    model = tiny_model("mixtral", vocab_size=49_152)
    model.save_pretrained(tmp_path)
    with Engine(tmp_path, device="cpu", tokenizer=SMOL) as engine:
        outputs = engine.generate(["Once"], routed(40, n=6, stop=["e"]))
    assert {sample.stop_reason for sample in outputs[0].outputs} == {"e"}
    assert_routes_match(model, outputs)


def test_tensors_line_routes_up_with_the_tokens_that_took_them(checkpoint):
    model, folder = checkpoint("qwen3_moe")
    with Engine(folder, device="cpu") as engine:
        outputs = engine.generate(random_prompts(3, 9), [routed(2), routed(4)])
        assert "routed_experts" not in to_tensors(outputs + engine.generate([[5]], fixed(1)))
    batch = to_tensors(outputs)
    assert batch["routed_experts"].shape == (2, 13, 2, 3)
    for ids, routes, length in zip(batch["input_ids"], batch["routed_experts"], (4, 12), strict=True):
        np.testing.assert_array_equal(routes[:length], oracle_routes(model, ids[:length].tolist()))
        assert (routes[length:] == -1).all()


def test_a_dense_model_has_no_routes_to_return(engine):
    with pytest.raises(InvalidRequestError, match="return_routed_experts needs a model with experts"):
        engine.generate([[5]], routed(1))

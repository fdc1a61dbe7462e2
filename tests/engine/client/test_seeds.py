import pytest

from rollout import Engine
from rollout.engine.client import seeds

from ...models import fixed, random_prompts, tokens_of

PROMPT, OTHER = random_prompts(12, 9)
UNSEEDED = fixed(12, seed=None)


def sample(engine, prompt, params=UNSEEDED):
    return tuple(engine.submit(prompt, params).result().outputs[0].token_ids)


def test_equal_prompts_with_one_seed_take_consecutive_indices(engine):
    (group,) = engine.generate([PROMPT], fixed(12, n=4))
    repeated = engine.generate([PROMPT, [5], PROMPT], fixed(12, n=2))
    assert [sample.index for output in repeated for sample in output.outputs] == [0, 1, 0, 1, 2, 3]
    assert tokens_of(repeated)[0] + tokens_of(repeated)[2] == tokens_of([group])[0]
    assert len({tuple(sample.token_ids) for sample in group.outputs}) == 4


def test_the_constructor_s_seed_makes_unseeded_requests_reproducible_yet_distinct(folder, model):
    def run(seed, version=None):
        with Engine(folder, device="cpu", seed=seed) as engine:
            if version:
                engine.update_weights(model, version=version)
            return [sample(engine, PROMPT) for _ in range(2)]

    assert run(1) == run(1)
    assert len({*run(1), *run(2), *run(1, version=5), *run(None), *run(None)}) == 10


def test_minus_one_is_no_seed(folder):
    with Engine(folder, device="cpu", seed=-1) as one, Engine(folder, device="cpu", seed=-1) as other:
        assert len({sample(one, PROMPT, fixed(12, seed=-1)) for _ in range(2)}) == 2
        assert sample(one, OTHER) != sample(other, OTHER)


def test_other_prompts_and_earlier_versions_change_no_sample(folder, model):
    with Engine(folder, device="cpu", seed=1) as whole, Engine(folder, device="cpu", seed=1) as restarted:
        for version in (1, 7, 3):
            sample(whole, PROMPT)
            whole.update_weights(model, version=version)
        restarted.update_weights(model, version=3)
        expected = [sample(whole, prompt) for prompt in (PROMPT, OTHER)]
        assert [sample(restarted, prompt) for prompt in (OTHER, PROMPT)] == expected[::-1]


def test_a_reused_version_label_repeats_no_sample(folder, model):
    with Engine(folder, device="cpu", seed=1) as engine:
        samples = []
        for version in (0, 0, 1, 0, 1, 1):
            engine.update_weights(model, version=version)
            samples += [sample(engine, PROMPT), sample(engine, PROMPT)]
    assert len(set(samples)) == len(samples)


def test_seeds_do_not_repeat_when_their_counts_are_dropped(monkeypatch):
    monkeypatch.setattr(seeds, "_MOST_PROMPTS", 4)
    monkeypatch.setattr(seeds, "_MOST_VERSIONS", 3)
    sequence = seeds.SeedSequence(1)
    taken = [sequence.take(step % 7, bytes([prompt % 9])) for step in range(30) for prompt in range(20)]
    assert len(set(taken)) == len(taken)
    assert len(sequence._counts) <= 5 and len(sequence._used) <= 3
    assert sequence.take(7, b"") == seeds.SeedSequence(1).take(7, b"")


@pytest.mark.parametrize(("settings", "warnings"), [({}, 1), ({"temperature": 0}, 0), ({"seed": None}, 0)])
def test_equal_seeded_requests_that_run_together_are_warned_of_once(engine, caplog, settings, warnings):
    short, long = fixed(4, **settings), fixed(900, n=16, **settings)
    engine.generate([PROMPT, PROMPT], short)
    engine.generate(PROMPT, short)
    assert not caplog.records
    for future in [engine.submit(PROMPT, long) for _ in range(3)]:
        future.cancel()
    assert caplog.text.count("the same prompt and seed=0") == warnings

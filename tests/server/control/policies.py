"""Versions of the tiny model, and whether an engine serves one."""

import functools

from safetensors.torch import save_file

from ...models import assert_matches_oracle, fixed, random_prompts, tiny_model


@functools.cache
def policy(seed):
    """Seed 0 is the one in the fixture `folder`."""
    return tiny_model(seed=seed)


def weights_of(seed):
    return {name: tensor.clone() for name, tensor in policy(seed).state_dict().items()}


def saved(weights, folder):
    save_file(weights, path := folder / f"{len(list(folder.iterdir()))}.safetensors")
    return str(path)


def assert_serves(engine, seed, version):
    outputs = engine.generate(random_prompts(20, 5, 7, 9), fixed(3))
    assert_matches_oracle(policy(seed), outputs)
    assert {each for output in outputs for each in output.outputs[0].weight_versions} == {version}

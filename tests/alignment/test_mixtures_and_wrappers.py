"""What is particular to aligned mixtures of experts, multimodal wrappers and users' own families."""

import copy

import pytest
import torch

from rollout import ConfigError, Engine, InvalidRequestError, align, token_logprobs

from ..engine.models.test_adding_a_family import MODELS, package  # noqa: F401
from ..models import assert_routes_match, fixed, tiny_model
from ..multimodal import tiny_wrapper
from .batches import assert_close, assert_like_stock, assert_same_gradients, gradients_of, padded, sequences

MIXTURES = ["mixtral", "qwen3_moe", "qwen3_5_moe"]


@pytest.mark.parametrize("family", MIXTURES)
def test_the_auxiliary_loss_and_its_gradients_are_the_stock_models(family):
    stock, model, (ids, mask) = tiny_model(family), align(tiny_model(family)), padded(sequences())
    expected = stock(ids, mask, output_router_logits=True).aux_loss[None]
    gradients = gradients_of(stock, expected)
    for loss in (
        model(ids, mask, output_router_logits=True).aux_loss,
        token_logprobs(model, ids, mask, return_aux_loss=True)[1],
    ):
        assert_close(loss[None], expected)
        assert_same_gradients(gradients_of(model, loss[None]), gradients)


def test_a_dense_model_has_no_auxiliary_loss(model):
    with pytest.raises(ConfigError, match="returns no aux_loss"):
        token_logprobs(model, *padded(sequences()), return_aux_loss=True)


@pytest.mark.parametrize("family", MIXTURES)
def test_the_routers_logits_give_the_engines_routes(checkpoint, family):
    model, folder = checkpoint(family)
    with Engine(folder, device="cpu", max_num_seqs=4) as engine:
        outputs = engine.generate(sequences(20, 5), fixed(6, return_routed_experts=True))
    assert_routes_match(align(copy.deepcopy(model)), outputs)


@pytest.mark.parametrize("kind", ["qwen3_5", "qwen3_5_moe", "mistral3", "llava"])
def test_a_wrapper_has_the_stock_values_and_gradients_for_text(kind):
    assert_like_stock(align(tiny_wrapper(kind)), tiny_wrapper(kind), sequences())


def test_positions_with_several_axes_must_be_those_of_text():
    model, ids = align(tiny_wrapper("qwen3_5")), torch.tensor(sequences(9))
    positions = torch.arange(9).repeat(4, 1, 1)
    assert torch.equal(model(ids, position_ids=positions).logits, model(ids).logits)
    positions[2, 0, 4] = 3
    with pytest.raises(InvalidRequestError, match="takes only text"):
        model(ids, position_ids=positions)


def test_no_state_passes_between_packed_sequences():
    stock, batch = tiny_model("qwen3_5"), sequences(21, 2, 40)
    ids, positions = (
        torch.cat([part(each) for each in batch])[None] for part in (torch.tensor, lambda s: torch.arange(len(s)))
    )
    expected = torch.cat([stock(torch.tensor([sequence])).logits for sequence in batch], dim=1)
    assert_close(align(stock)(ids, position_ids=positions).logits, expected)


@pytest.mark.parametrize("model_type", MODELS)
def test_a_family_from_an_installed_package_needs_no_more_code(package, model_type):  # noqa: F811
    stock = tiny_model("llama", model_type=model_type, **MODELS[model_type])
    assert_like_stock(align(copy.deepcopy(stock)), stock, sequences())

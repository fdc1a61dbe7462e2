"""On a GPU, in half precision, an aligned model's logprobs are the engine's. Each comparison is `torch.equal`."""

import copy
import gc
import math
import tempfile

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForMultimodalLM

from rollout import Engine, align, to_tensors, token_logprobs

from ..cluster.test_tensor_parallelism import start
from ..engine.core.test_same_bits import SHAPES, VOCAB
from ..fp8 import FORMATS
from ..models import fixed
from ..multimodal import QWEN_TOWER
from ..processes import ROOT
from ..trainers.adapters import lora
from .batches import gradients_of, padded, plain_logprobs, relative_error, scored, sequences

pytestmark = pytest.mark.gpu


def two_layers(family, **settings):
    sizes = {"num_hidden_layers": 2, "vocab_size": VOCAB, "max_position_embeddings": 8192}
    return AutoConfig.for_model(family, **sizes | SHAPES[family] | settings)


def wrapped(kind):
    return AutoConfig.for_model(kind, text_config=two_layers(f"{kind}_text").to_dict(), vision_config=QWEN_TOWER)


WINDOWS = {"use_sliding_window": True, "sliding_window": 300, "max_window_layers": 1}
MODELS = {
    "qwen2.5-1.5b": AutoConfig.from_pretrained(ROOT / "benchmarks/shapes/qwen2.5-1.5b"),
    "qwen3": two_layers("qwen3", **WINDOWS),
    "llama": two_layers("llama", attention_bias=True, mlp_bias=True),
    "mistral": two_layers("mistral"),
    "mixtral": two_layers("mixtral", intermediate_size=3584),
    "qwen3_moe": two_layers("qwen3_moe"),
    "qwen3_5": wrapped("qwen3_5"),
    "qwen3_5_moe": wrapped("qwen3_5_moe"),
}
PER_HEAD = ("A_log", "dt_bias")
OPTIONS = {"loader": "empty", "max_model_len": 8192, "max_num_seqs": 8, "kv_cache_bytes": 1 << 30}


@pytest.fixture(autouse=True)
def freed():
    """An aligned model refers to itself."""
    yield
    gc.collect()
    torch.cuda.empty_cache()


def random_model(name):
    config, dtype = MODELS[name], torch.float16 if name == "llama" else torch.bfloat16
    auto = AutoModelForMultimodalLM if hasattr(config, "text_config") else AutoModelForCausalLM
    torch.manual_seed(0)
    with torch.device("cuda"), torch.no_grad():
        model = auto.from_config(copy.deepcopy(config), dtype=dtype)
        for path, parameter in model.named_parameters():
            if path.endswith("A_log"):
                parameter.copy_(torch.linspace(-7, 1, len(parameter)))
            if parameter.ndim == 1:
                parameter += 0.2 * torch.randn_like(parameter)
    return model


@pytest.fixture(scope="module", params=MODELS)
def stock(request):
    return random_model(request.param)


@pytest.fixture(scope="module")
def aligned(stock):
    """One comes from `from_pretrained`, after which transformers may swap its kernels at each change of mode."""
    if stock.config.model_type != "qwen3":
        return align(copy.deepcopy(stock))
    with tempfile.TemporaryDirectory() as folder:
        stock.save_pretrained(folder)
        return align(AutoModelForCausalLM.from_pretrained(folder, dtype=stock.dtype).to(stock.device))


@pytest.fixture(scope="module")
def native_engine(stock, tmp_path_factory):
    stock.config.save_pretrained(folder := tmp_path_factory.mktemp("shape"))
    with Engine(folder, dtype=stock.dtype, **OPTIONS) as engine:
        yield engine


def sample(engine, model, temperature=0.7, lengths=(596, 1500, 41)):
    """The longest sequences have more than 8,000 tokens."""
    engine.update_weights(model)
    routes = any("experts" in name for name, _ in model.named_parameters())
    params = [fixed(n, n=2, temperature=temperature, return_routed_experts=routes) for n in lengths]
    return engine.generate(sequences(8100 - lengths[0], 1, 300, vocab=VOCAB), params)


@pytest.fixture(scope="module")
def samples(native_engine, aligned):
    return {temperature: sample(native_engine, aligned, temperature) for temperature in (1.0, 0.7)}


def assert_equal(model, outputs, side):
    pairs = [(output.prompt_token_ids, sample) for output in outputs for sample in output.outputs]
    ids, mask = padded([prompt + sample.token_ids for prompt, sample in pairs], side, "cuda")
    logprobs = token_logprobs(model, ids, mask, temperature=outputs[0].params.temperature).detach()
    for row, (_, sample) in enumerate(pairs):
        own = scored(logprobs[row, None], mask[row, None])[-len(sample.logprobs) :]
        assert torch.equal(own.cpu(), torch.tensor(sample.logprobs))


@pytest.mark.parametrize("temperature", [1.0, 0.7])
@pytest.mark.parametrize("side", ["right", "left"])
@torch.no_grad()
def test_every_sampled_token(aligned, samples, temperature, side):
    assert_equal(aligned, samples[temperature], side)


def test_in_any_batch_and_after_each_change_of_mode(aligned, samples):
    for output, training in zip(samples[0.7], (True, False, True), strict=True):
        assert_equal(aligned.train(training), [output], "both")


@torch.no_grad()
def test_with_fp32_weights_under_autocast(aligned, samples):
    with torch.autocast("cuda", aligned.dtype):
        assert_equal(copy.deepcopy(aligned).float(), samples[0.7], "right")


@torch.no_grad()
def test_the_routes(aligned, samples):
    output = samples[0.7][0]
    if (routes := output.outputs[0].routed_experts) is None:
        pytest.skip("the model has no experts")
    ids = torch.tensor([output.prompt_token_ids + output.outputs[0].token_ids[:-1]], device="cuda")
    logits = torch.stack(aligned(ids, output_router_logits=True, logits_to_keep=1).router_logits, dim=1)
    chosen = logits.argsort(dim=2, descending=True, stable=True)[..., : routes.shape[2]]
    assert torch.equal(chosen.cpu(), torch.tensor(routes).long())


def with_lora(stock):
    experts = [name for name in ("experts.gate_up_proj", "experts.down_proj") if name in str(list(stock.state_dict()))]
    names = ["q_proj", "v_proj", "o_proj", "in_proj_qkv", "in_proj_a", "out_proj"]
    names += [] if experts else ["gate_proj", "down_proj"]
    return lora(r=16, lora_alpha=2, target_modules=names, target_parameters=experts or None)(copy.deepcopy(stock))


@torch.no_grad()
def test_with_unmerged_lora(native_engine, stock):
    model = align(with_lora(stock))
    assert_equal(model, sample(native_engine, model, lengths=(100, 100, 41)), "left")


@pytest.mark.parametrize("formats", FORMATS)
@torch.no_grad()
def test_in_fp8(stock, tmp_path, formats):
    stock.config.save_pretrained(tmp_path)
    with Engine(tmp_path, dtype=stock.dtype, **FORMATS[formats], **OPTIONS) as engine:
        model = align(with_lora(stock) if formats == "weights" else copy.deepcopy(stock), like=engine)
        assert_equal(model, sample(engine, model, lengths=(100, 300, 41)), "left")


@torch.no_grad()
def test_without_align_they_differ(stock, samples):
    batch = to_tensors(samples[1.0][1:], device="cuda")
    gaps = token_logprobs(stock, batch["input_ids"], batch["attention_mask"]) - batch["logprobs"][:, 1:]
    assert 0 < gaps[batch["completion_mask"][:, 1:] == 1].abs().mean() < 0.1


def round_the_merged_weights(adapted, dtype):
    """Moves an fp32 model's base, so that each weight and its adapter add up to what the engine holds."""
    adapted.merge_adapter()
    for frozen in (parameter for parameter in adapted.parameters() if not parameter.requires_grad):
        frozen.copy_(frozen.to(dtype))
    adapted.unmerge_adapter()


@pytest.mark.parametrize("adapt", [copy.deepcopy, with_lora])
def test_each_gradient_is_about_as_close_to_fp32_as_the_stock_models(stock, adapt):
    """In half precision a few tokens go to other experts, by chance, so it takes many to compare two models.

    Rounding the merged weights moves some adapters' gradients even in fp32. So each part of an aligned model is
    compared with fp32 at the weights that the engine holds, and the whole with fp32 at the unrounded ones.
    """
    batch, stock = sequences(3000, 2500, 333, 2, vocab=VOCAB), adapt(stock)
    ids, mask = padded(batch, "left", "cuda")
    wide, aligned = copy.deepcopy(stock).float(), align(copy.deepcopy(stock))
    wide.train().gradient_checkpointing_enable()  # or fp32 attention would fill the GPU
    exact = served = gradients_of(wide, plain_logprobs(wide, batch))
    if adapt is with_lora:
        round_the_merged_weights(wide, stock.dtype)
        served = gradients_of(wide, plain_logprobs(wide, batch))

    def errors(model, logprobs, reference):
        """Chance rules the error of a gradient that a few numbers decide.

        So parameters with a number for each head count only in all, and an adapter's two factors count together.
        """
        grads = gradients_of(model, logprobs)
        model.zero_grad()
        found = {}
        for name in (name for name in exact if not name.endswith(PER_HEAD)):
            part = name.partition(".lora_")[0]
            found[part] = math.hypot(found.get(part, 0), relative_error(grads[name], reference[name]))
        return found | {"all": sum((grads[name] - exact[name]).square().sum().item() for name in exact) ** 0.5}

    usual = errors(stock, plain_logprobs(stock, batch), exact)
    own = errors(aligned, scored(token_logprobs(aligned, ids, mask), mask), served)
    ratios = {name: own[name] / usual[name] for name in own}
    print({name: round(ratio, 2) for name, ratio in ratios.items()})
    assert not {name: ratio for name, ratio in ratios.items() if not ratio <= 1.5}
    assert ratios["all"] <= 1.05


@pytest.mark.parametrize(("size", "name"), [(2, "llama"), (4, "qwen3_5_moe"), (8, "qwen3")])
@torch.no_grad()
def test_like_a_tensor_parallel_pool(local_ray, tmp_path, size, name):
    (model := random_model(name)).config.save_pretrained(tmp_path)
    with start(tmp_path, size, dtype=model.dtype, **OPTIONS) as pool:
        assert_equal(model, sample(pool, align(model, like=pool), lengths=(20, 40, 9)), "left")
        assert pool.stats()["cuda_graphs"]

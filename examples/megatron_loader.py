"""A custom loader for a Megatron-style checkpoint of a Llama or Qwen model.

The checkpoint has one file for each tensor-parallel rank of the trainer, `mp_rank_NN/model_optim_rng.pt`. Every tensor
is yielded as slices of the Hugging Face tensors that it holds, so nothing is put together, and the engine's
tensor-parallel size need not be the trainer's.

    python examples/megatron_loader.py Qwen/Qwen3-8B /data/run/iter_0001000 --tensor-parallel-size 2
"""

import argparse
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

import rollout
from rollout import LoadContext, Shard

VOCABULARY = {"embedding.word_embeddings.weight": "model.embed_tokens.weight", "output_layer.weight": "lm_head.weight"}
REPLICATED = {
    "self_attention.linear_qkv.layer_norm_weight": "input_layernorm.weight",
    "self_attention.q_layernorm.weight": "self_attn.q_norm.weight",
    "self_attention.k_layernorm.weight": "self_attn.k_norm.weight",
    "self_attention.linear_proj.bias": "self_attn.o_proj.bias",
    "mlp.linear_fc1.layer_norm_weight": "post_attention_layernorm.weight",
    "mlp.linear_fc2.bias": "mlp.down_proj.bias",
}
SPLIT_BY_COLUMN = {
    "self_attention.linear_proj.weight": "self_attn.o_proj.weight",
    "mlp.linear_fc2.weight": "mlp.down_proj.weight",
}
Items = Iterator[tuple[str, torch.Tensor | Shard]]


def load(context: LoadContext) -> Items:
    folder = Path(context.options["path"]).expanduser()
    if not (files := sorted(folder.glob("mp_rank_??/model_optim_rng.pt"))):
        raise FileNotFoundError(f"{folder} has no mp_rank_00/model_optim_rng.pt")
    for rank, file in enumerate(files):
        with torch.serialization.safe_globals([argparse.Namespace]):  # Megatron saves its arguments too
            state = torch.load(file, map_location="cpu", mmap=True, weights_only=True)["model"]
        for name, tensor in state.items():
            if not name.endswith("_extra_state"):
                yield from convert(name, tensor, rank, context.config)


def convert(name: str, tensor: torch.Tensor, rank: int, config: Any) -> Items:
    if name in VOCABULARY:
        start = rank * len(tensor)
        if start < config.vocab_size:  # the rows beyond it are padding
            yield VOCABULARY[name], rows(tensor[: config.vocab_size - start], start)
    elif name == "decoder.final_layernorm.weight":
        if rank == 0:
            yield "model.norm.weight", tensor
    else:
        layer, _, part = name.removeprefix("decoder.layers.").partition(".")
        for own, value in convert_layer(part, tensor, rank, config):
            yield f"model.layers.{layer}.{own}", value


def convert_layer(name: str, tensor: torch.Tensor, rank: int, config: Any) -> Items:
    module, _, kind = name.rpartition(".")
    if name in REPLICATED:
        if rank == 0:
            yield REPLICATED[name], tensor
    elif name in SPLIT_BY_COLUMN:
        yield SPLIT_BY_COLUMN[name], Shard(tensor, (0, rank * tensor.shape[1]))
    elif module == "mlp.linear_fc1":  # this rank's rows of the gate, then its rows of the up projection
        for projection, half in zip(("gate", "up"), tensor.chunk(2), strict=True):
            yield f"mlp.{projection}_proj.{kind}", rows(half, rank * len(half))
    elif module == "self_attention.linear_qkv":  # group by group: its query heads, its key head, its value head
        head = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
        heights = (config.num_attention_heads // config.num_key_value_heads * head, head, head)
        groups = tensor.split(sum(heights))
        for index, group in enumerate(groups, start=rank * len(groups)):
            for projection, part in zip("qkv", group.split(heights), strict=True):
                yield f"self_attn.{projection}_proj.{kind}", rows(part, index * len(part))
    else:
        raise ValueError(f"no rule converts {name}")


def rows(tensor: torch.Tensor, start: int) -> Shard:
    return Shard(tensor, (start, 0)[: tensor.ndim])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", help="the Hugging Face model that gives the config and the tokenizer")
    parser.add_argument("checkpoint", type=Path, help="the folder of one iteration")
    parser.add_argument("--tensor-parallel-size", type=int, default=1)
    parser.add_argument("--prompt", default="The capital of France is")
    args = parser.parse_args()
    rollout.start_local_ray()
    options = {"loader": load, "loader_options": {"path": args.checkpoint.absolute()}}
    with rollout.RolloutPool(args.model, tensor_parallel_size=args.tensor_parallel_size, **options) as pool:
        print(pool.generate([args.prompt], rollout.SamplingParams(max_tokens=32))[0].outputs[0].text)


if __name__ == "__main__":
    main()

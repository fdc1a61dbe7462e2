"""Trains a tiny Qwen3.5 with its MTP head, and counts the drafts that an engine accepts with those files.

In its language, each token follows from the two before it. So the head is right only if it gets both of its inputs.
"""

import argparse
import copy
import json
from pathlib import Path

import torch
from engines import QWEN3_5_IN_VLLM, Vllm
from safetensors.torch import load_file, save_file
from torch import nn
from torch.nn.functional import cross_entropy
from transformers import AutoConfig, AutoModelForMultimodalLM

import rollout

SHAPE = Path(__file__).parent / "shapes/qwen3.5-9b"
SIZES = {"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 2, "num_key_value_heads": 1}
SIZES |= {"linear_num_key_heads": 1, "linear_num_value_heads": 2, "vocab_size": 256, "eos_token_id": 255}
WORDS, NOISE, DRAFTS = 12, 0.1, 3
FOLLOWER = torch.randint(WORDS, (WORDS, WORDS), generator=torch.Generator().manual_seed(0))


def texts(count: int, length: int) -> torch.Tensor:
    ids = torch.randint(WORDS, (count, length))
    for at in range(2, length):
        ids[:, at] = FOLLOWER[ids[:, at - 2], ids[:, at - 1]].where(torch.rand(count) > NOISE, ids[:, at])
    return ids


class Head(nn.Module):
    def __init__(self, text_model: nn.Module) -> None:
        super().__init__()
        config, size = copy.deepcopy(text_model.config), text_model.config.hidden_size
        config.num_hidden_layers, config.layer_types = 1, ["full_attention"]
        self.body, self.fc = type(text_model)(config), nn.Linear(2 * size, size, bias=False)
        self.pre_fc_norm_embedding, self.pre_fc_norm_hidden = (copy.deepcopy(text_model.norm) for _ in range(2))
        del self.body.embed_tokens

    def forward(self, embedded: torch.Tensor, hidden: torch.Tensor) -> torch.Tensor:
        joined = torch.cat([self.pre_fc_norm_embedding(embedded), self.pre_fc_norm_hidden(hidden)], dim=-1)
        return self.body(inputs_embeds=self.fc(joined), use_cache=False).last_hidden_state


def train(folder: Path, steps: int) -> None:
    torch.manual_seed(0)
    config = AutoConfig.from_pretrained(SHAPE)
    config.text_config.update(SIZES | {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]})
    config.vision_config.update(
        {"depth": 1, "hidden_size": 64, "intermediate_size": 64, "num_heads": 1, "out_hidden_size": 128}
    )
    model = AutoModelForMultimodalLM.from_config(config, dtype=torch.float32)
    head = Head(text_model := model.model.language_model)
    optimizer = torch.optim.AdamW([*text_model.parameters(), *model.lm_head.parameters(), *head.parameters()], 3e-3)
    for _ in range(steps):
        ids, loss = texts(16, 48), 0
        hidden = text_model(ids, use_cache=False).last_hidden_state
        for ahead in range(1, 2 + DRAFTS):
            loss += cross_entropy(model.lm_head(hidden[:, :-1]).mT, ids[:, ahead:])
            hidden = head(text_model.embed_tokens(ids[:, ahead:]), hidden[:, :-1]) if ahead <= DRAFTS else None
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    model.bfloat16().save_pretrained(folder)
    named = {f"mtp.{name.removeprefix('body.')}": x.bfloat16() for name, x in head.state_dict().items()}
    save_file(load_file(folder / "model.safetensors") | named, folder / "model.safetensors")


def with_rollout(folder: Path, prompts: list[list[int]], params: dict) -> tuple[float, float]:
    with rollout.Engine(folder, speculation="mtp", max_model_len=64, max_num_seqs=1) as engine:
        engine.generate(prompts, rollout.SamplingParams(**params))
        return engine.stats()["draft_tokens"], engine.stats()["accepted_draft_tokens"]


def with_vllm(folder: Path, prompts: list[list[int]], params: dict) -> tuple[float, float]:
    vllm, drafter = (
        Vllm().vllm,
        {"method": "mtp", "num_speculative_tokens": DRAFTS, "draft_sample_method": "probabilistic"},
    )
    options = {"skip_tokenizer_init": True, "disable_log_stats": False, "enforce_eager": True, "max_model_len": 64}
    options |= {"gpu_memory_utilization": 0.05, "kv_cache_memory_bytes": 1 << 30}
    llm = vllm.LLM(str(folder), speculative_config=drafter, **options, **QWEN3_5_IN_VLLM)
    llm.generate([{"prompt_token_ids": ids} for ids in prompts], vllm.SamplingParams(detokenize=False, **params))
    counts = {metric.name: getattr(metric, "value", None) for metric in llm.get_metrics()}
    return counts["vllm:spec_decode_num_draft_tokens"], counts["vllm:spec_decode_num_accepted_tokens"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="the model is trained and saved there, unless it exists")
    parser.add_argument("--engine", choices=["rollout", "vllm"], default="rollout")
    parser.add_argument("--steps", type=int, default=200)
    args = parser.parse_args()
    if not args.folder.exists():
        train(args.folder, args.steps)
    torch.manual_seed(1)
    run = with_rollout if args.engine == "rollout" else with_vllm
    drafted, accepted = run(args.folder, texts(32, 8).tolist(), {"max_tokens": 40, "ignore_eos": True})
    print(json.dumps({"engine": args.engine, "drafts": drafted, "acceptance": round(accepted / drafted, 3)}))


if __name__ == "__main__":
    main()

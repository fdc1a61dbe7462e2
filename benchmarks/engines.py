"""The two engines behind one interface, set up alike: bf16 or FP8, random weights, logprobs returned."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

SETTINGS = {"max_model_len": 9216, "max_num_seqs": 512, "gpu_memory_utilization": 0.92}
IN_FP8 = {"quantization": "fp8", "kv_cache_dtype": "fp8"}
"""Both engines spell it so."""
QWEN3_5_IN_VLLM = {"language_model_only": True, "gdn_prefill_backend": "triton"}
_SPREAD, _SPREAD_OF_CODES = 0.02, 80
"""A matrix's largest value is about 5.6 standard deviations, which vLLM's one scale for it would put at 448."""


class Rollout:
    def __init__(self) -> None:
        import rollout

        rollout.start_local_ray()
        self.pool_class, self.params = rollout.RolloutPool, rollout.SamplingParams

    @contextmanager
    def serving(self, folder: Path, **options: Any) -> Iterator[None]:
        with self.pool_class(folder, devices=[0], loader="dummy", **SETTINGS, **options) as self.pool:
            yield

    def generate(self, prompts: list[list[int]], params: list[Any]) -> list[Any]:
        return self.pool.generate(prompts, params)


class Vllm:
    def __init__(self) -> None:
        os.environ.update(
            VLLM_USE_FLASHINFER_SAMPLER="0",
            VLLM_USE_DEEP_GEMM="0",
            VLLM_NO_USAGE_STATS="1",
            VLLM_HOST_IP="127.0.0.1",
            HF_HUB_OFFLINE="1",
        )
        import vllm

        self.vllm = vllm

    def params(self, **fields: Any) -> Any:
        return self.vllm.SamplingParams(logprobs=0, flat_logprobs=True, detokenize=False, **fields)

    @contextmanager
    def serving(self, folder: Path, **options: Any) -> Iterator[None]:
        is_qwen3_5 = "qwen3_5" in json.loads((folder / "config.json").read_text())["model_type"]
        self.llm = self.vllm.LLM(
            str(folder),
            load_format="dummy",
            skip_tokenizer_init=True,
            worker_extension_cls="engines.RedrawWeights",
            enable_prefix_caching=True,
            **SETTINGS,
            **options,
            **(QWEN3_5_IN_VLLM if is_qwen3_5 else {}),
        )
        self.llm.collective_rpc("redraw_weights")
        yield

    def generate(self, prompts: list[list[int]], params: list[Any]) -> list[Any]:
        return self.llm.generate([{"prompt_token_ids": prompt} for prompt in prompts], params, use_tqdm=False)


class RedrawWeights:
    """vLLM's dummy weights are nearly zero, and a GPU multiplies zeros faster than real weights.

    In FP8 they have been quantised by now, so the codes and their scales are set to stand for the same distribution.
    """

    def redraw_weights(self: Any) -> None:
        with torch.no_grad():
            for name, parameter in self.get_model().named_parameters():
                if parameter.dtype == torch.float8_e4m3fn:
                    drawn = torch.empty_like(parameter, dtype=torch.bfloat16).normal_(0, _SPREAD_OF_CODES)
                    parameter.copy_(drawn.clamp_(-448, 448))
                elif name.endswith("weight_scale"):
                    parameter.fill_(_SPREAD / _SPREAD_OF_CODES)
                elif parameter.ndim > 1:
                    parameter.normal_(0, _SPREAD)
                else:
                    parameter.fill_(0 if name.endswith("bias") else 1)


ENGINES = {"rollout": Rollout, "vllm": Vllm}

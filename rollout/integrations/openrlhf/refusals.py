"""The releases and flags of OpenRLHF that cannot run on this engine. The checks import no torch."""

import argparse
from collections.abc import Sequence
from importlib import metadata

from ...errors import ConfigError

RELEASES = ("0.11.2",)
"""OpenRLHF has no interface for an engine, and changes its calls to vLLM between patch releases."""


def check_release() -> None:
    try:
        release = metadata.version("openrlhf")
    except metadata.PackageNotFoundError:
        raise ConfigError("OpenRLHF is not installed; install rollout-actor[openrlhf]") from None
    if release.partition("+")[0] not in RELEASES:
        raise ConfigError(f"OpenRLHF {release} is not supported; install openrlhf=={RELEASES[-1]}")


def read_flags(words: Sequence[str]) -> argparse.Namespace:
    """Those that bear on the engine, with OpenRLHF's defaults. Like OpenRLHF, it accepts abbreviations."""
    parser = argparse.ArgumentParser(prog="rollout openrlhf", usage=argparse.SUPPRESS, add_help=False)
    add = parser.add_argument
    add("--help", "-h", action="store_true")
    add("--vllm.num_engines", dest="engines", type=int, default=0)
    add("--vllm.sync_backend", dest="backend", default="nccl", choices=["nccl", "gloo"])
    add("--vllm.sync_with_ray", dest="with_ray", action="store_true")
    add("--data.max_images_per_prompt", dest="images", type=int, default=0)
    add("--ds.lora.rank", dest="lora_rank", type=int, default=0)
    add("--ds.load_in_4bit", dest="four_bits", action="store_true")
    add("--ds.param_dtype", dest="dtype", default="bf16")
    add("--use_ms", dest="modelscope", action="store_true")
    return parser.parse_known_args(words)[0]


def check_flags(flags: argparse.Namespace) -> None:
    if flags.engines < 1:
        raise ConfigError("--vllm.num_engines must be at least 1, since OpenRLHF generates in no other way")
    if flags.images > 0:
        raise ConfigError("--data.max_images_per_prompt must be 0, since the engine takes no images")
    if flags.lora_rank > 0:
        raise ConfigError("--ds.lora.rank must be 0, since OpenRLHF does not merge an adapter before it sends weights")
    if flags.four_bits:
        raise ConfigError("--ds.load_in_4bit is not supported, since OpenRLHF would send quantised weights")
    if flags.modelscope:
        raise ConfigError("--use_ms does not reach the engine; download the model, and give its folder")
    if flags.with_ray and flags.backend == "gloo":
        raise ConfigError(
            "--vllm.sync_with_ray does not work with --vllm.sync_backend gloo, since Ray would build its group on "
            "DeepSpeed's, which the engines are not in; leave --vllm.sync_with_ray out"
        )

"""The `rollout` command. Neither torch nor Ray is imported until the arguments are known to be good."""

import argparse
import json
import os
import re
import signal
import sys
import threading
from contextlib import suppress
from typing import Any

_EXIT_SECONDS = 15
_WITHOUT_EFFECT = {
    "--enable-auto-tool-choice": 0,
    "--enable-chunked-prefill": 0,
    "--enable-prefix-caching": 0,
    "--enable-scale-out": 0,
    "--enable-sleep-mode": 0,
    "--enforce-eager": 0,
    "--distributed-executor-backend": 1,
    "--max-logprobs": 1,
    "--uvicorn-log-level": 1,
}
"""Flags of vLLM that ask for what is always on here, or change no result, and how many values each takes."""
_TOOL_PARSERS = {"hermes": "hermes", "llama3_json": "llama3_json", "qwen3_coder": "qwen3_xml", "qwen3_xml": "qwen3_xml"}
"""vLLM's names, each with its `response_template`."""


def _seconds(text: str) -> float:
    with suppress(ValueError):
        if 0 < float(text) <= 86400:
            return float(text)
    raise argparse.ArgumentTypeError(f"must be a number of seconds above 0 and up to 86400, but is {text!r}")


def _count(text: str) -> int:
    """As in vLLM, 1k is 1,000 and 1K is 1,024."""
    if (found := re.fullmatch(r"([0-9]+)([kmgKMG]?)", text)) and int(found[1]):
        return int(found[1]) * (1024 if found[2].isupper() else 1000) ** " kmg".index(found[2].lower())
    raise argparse.ArgumentTypeError(f"must be a whole number above 0, such as 4096 or 4K, but is {text!r}")


def _json_object(text: str) -> dict[str, Any]:
    with suppress(ValueError):
        if isinstance(value := json.loads(text), dict):
            return value
    raise argparse.ArgumentTypeError(f"must be a JSON object, but is {text!r}")


def _nccl_config(text: str) -> None:
    if _json_object(text) not in ({}, {"backend": "nccl"}):
        raise argparse.ArgumentTypeError(f"""can only be '{{"backend": "nccl"}}', but is {text!r}""")


def _tool_parser(name: str) -> str:
    if name not in _TOOL_PARSERS:
        raise argparse.ArgumentTypeError(f"must be one of {', '.join(_TOOL_PARSERS)}, but is {name!r}")
    return _TOOL_PARSERS[name]


def _add_doctor_flags(doctor: argparse.ArgumentParser) -> None:
    doctor.add_argument(
        "--address", help="the cluster, as host:port or ray://host:port (default: RAY_ADDRESS, else a local Ray)"
    )
    doctor.add_argument(
        "--devices",
        nargs="+",
        metavar="DEVICE[@NODE]",
        help="GPU ids, UUIDs or cpu; NODE is a node id, address or host name (default: every GPU of every node)",
    )
    doctor.add_argument(
        "--timeout", type=_seconds, default=60.0, metavar="SECONDS", help="the collective's deadline (default: 60)"
    )
    doctor.add_argument("--share-gpus-for-tests", action="store_true", help="let NCCL run twice on one GPU")


def _add_serve_flags(serve: argparse.ArgumentParser) -> None:
    """Each is stored under the name of its Python option, and only if it is given."""
    serve.add_argument("model", metavar="MODEL", help="a hub name or a folder")
    add = (server := serve.add_argument_group("the server")).add_argument
    add("--host", default="127.0.0.1", help="any but loopback needs --api-key or --trusted-network")
    add("--port", type=int, default=8000, help="0 is any free one (default: 8000)")
    add("--api-key", metavar="KEY", help="default: ROLLOUT_API_KEY, else VLLM_API_KEY")
    add("--trusted-network", action="store_true", help="all who reach the port may use and overwrite the model")
    add("--served-model-name", dest="model_name", metavar="NAME", help="default: MODEL")
    add("--max-body-bytes", type=_count, metavar="N")
    add("--max-queued-samples", type=_count, metavar="N")
    add("--return-sampling-mask", action="store_true", help="answer with the ids that top_k and top_p have kept")
    add("--enable-return-routed-experts", action="store_true", help="answer with the experts of each token")
    add("--routed-experts-format", choices=["vllm", "verifiers"], help="whose form they have (default: vllm)")
    add("--reasoning-parser", choices=["deepseek_r1", "qwen3"], help="read <think> even if the chat template lacks it")
    add = server.add_mutually_exclusive_group().add_argument
    add("--response-template", type=lambda name: None if name == "none" else name, help="how tool calls are parsed")
    add("--tool-call-parser", dest="response_template", type=_tool_parser, metavar="NAME", help="the same, as in vLLM")

    add = serve.add_argument_group("control").add_argument
    add("--no-control", dest="control", action="store_false", default=True, help="no pause, sleep or update routes")
    add("--trainer-vllm-version", metavar="X.Y.Z", help="the trainer's release of vLLM; packed transfers need it")
    add("--checkpoint-root", metavar="FOLDER", help="allows updates from the checkpoints inside it")
    add("--control-timeout", type=_seconds, metavar="SECONDS", help="for a whole update, pause or sleep (default: 600)")

    add = serve.add_argument_group("placement").add_argument
    add("--tensor-parallel-size", "-tp", type=_count, default=1, metavar="N", help="the workers of a replica")
    add(
        "--data-parallel-size", "-dp", type=_count, metavar="N", help="the replicas (default: 1, or as --devices allow)"
    )
    add("--devices", nargs="+", metavar="DEVICE[@NODE]", help="GPU ids, UUIDs or cpu (default: GPUs from Ray)")
    add("--share-gpus-for-tests", action="store_true", help="let NCCL run twice on one GPU")
    add("--start-timeout", type=_seconds, metavar="SECONDS")

    add = serve.add_argument_group("the engine").add_argument
    add("--dtype")
    add("--quantization", "-q", choices=["fp8"], help="round the layers' weights and their inputs")
    add("--kv-cache-dtype", choices=["auto", "fp8", "fp8_e4m3"], help="default: auto, which is --dtype")
    drafters = "auto (the default), none, ngram, mtp, or the hub name or folder of a draft model"
    add("--speculation", type=lambda name: None if name == "none" else name, metavar="DRAFTER", help=drafters)
    add("--tokenizer")
    add("--revision")
    add("--trust-remote-code", action="store_true")
    add("--load-format", dest="loader", help="auto, dummy, empty or a loader's name")
    add("--model-loader-extra-config", dest="loader_options", type=_json_object, metavar="JSON")
    add("--hf-overrides", dest="config", type=_json_object, metavar="JSON")
    add("--model-impl", dest="family", type=lambda name: "auto" if name == "vllm" else name, help="or transformers")
    add("--max-model-len", type=lambda text: None if text in ("auto", "-1") else _count(text), metavar="N")
    add("--max-num-seqs", type=_count, metavar="N")
    add("--max-num-batched-tokens", dest="max_prefill_tokens", type=_count, metavar="N")
    add("--gpu-memory-utilization", type=float, metavar="FRACTION")
    add("--kv-cache-memory-bytes", dest="kv_cache_bytes", type=_count, metavar="N")
    add("--host-cache-bytes", type=lambda text: 0 if text == "0" else _count(text), metavar="N")
    add("--stage-updates", action="store_true", help="keep serving the old weights if an update fails")
    add("--seed", type=int)

    add = serve.add_argument_group("accepted from vLLM's command lines, without effect").add_argument
    add("--logprobs-mode", dest="_", choices=["processed_logprobs"])
    add("--weight-transfer-config", dest="_", type=_nccl_config, metavar="JSON")
    for flag, values in _WITHOUT_EFFECT.items():
        add(flag, dest="_", metavar="VALUE") if values else add(flag, dest="_", action="store_true")


def _add_openrlhf_flags(openrlhf: argparse.ArgumentParser) -> None:
    openrlhf.add_argument("--engine-options", type=_json_object, default={}, metavar="JSON")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="rollout", description="A rollout engine for RL trainers.")
    add = parser.add_subparsers(required=True, dest="command").add_parser
    summary = "Check each node of a Ray cluster, and run a real collective. Exits with 1 on a failure."
    _add_doctor_flags(add("doctor", help=summary, description=summary))
    summary = "Serve a model over HTTP to the clients and trainers of vLLM, until SIGTERM or Ctrl-C."
    _add_serve_flags(
        add("serve", help=summary, description=summary, argument_default=argparse.SUPPRESS, allow_abbrev=False)
    )
    summary = "Run OpenRLHF's train_ppo_ray on this engine. It takes OpenRLHF's flags, and --engine-options JSON."
    _add_openrlhf_flags(add("openrlhf", help=summary, add_help=False, allow_abbrev=False))
    summary = "Run verl's main_ppo on this engine, with Ray on loopback and no wandb. It takes verl's overrides."
    add("verl", help=summary, add_help=False)
    return parser


def _with_dashes(word: str) -> str:
    """vLLM takes `--max_model_len` too."""
    return re.sub(r"^--[\w-]+", lambda flag: flag[0].replace("_", "-"), word)


def _doctor(address: str | None, devices: list[str] | None, timeout: float, share_gpus_for_tests: bool) -> int:
    from .doctor.command import Doctor

    return Doctor(timeout, share_gpus_for_tests).run(address, devices)


def _serve(_: Any = None, **flags: Any) -> int:
    try:
        from .server.command import run
    except ImportError as error:  # it names the extra
        sys.exit(f"rollout serve: {error}")
    flags.setdefault("api_key", os.environ.get("ROLLOUT_API_KEY") or os.environ.get("VLLM_API_KEY") or None)
    return run(**flags)


def _openrlhf(flags: list[str], engine_options: dict[str, Any]) -> int:
    from .integrations.openrlhf.command import run

    return run(flags, engine_options)


def _verl(flags: list[str]) -> int:
    from .integrations.verl.command import run

    return run(flags)


def _parse(words: list[str]) -> dict[str, Any]:
    if words[:1] not in (["openrlhf"], ["verl"]):
        return vars(_parser().parse_args(list(map(_with_dashes, words))))
    ours, theirs = _parser().parse_known_args(words)
    return vars(ours) | {"flags": theirs}


def main() -> None:
    arguments = _parse(sys.argv[1:])
    commands: dict[str, Any] = {"doctor": _doctor, "openrlhf": _openrlhf, "serve": _serve, "verl": _verl}
    command = commands[arguments.pop("command")]
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        status = command(**arguments)
    except KeyboardInterrupt:
        status = 0 if command is _serve else 130
    # Ray's exit handler would wait for a cluster that does not answer.
    last_resort = threading.Timer(_EXIT_SECONDS, os._exit, [status])
    last_resort.daemon = True
    last_resort.start()
    sys.exit(status)


if __name__ == "__main__":
    main()

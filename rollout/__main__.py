"""The `rollout` command. Neither torch nor Ray is imported until the arguments are known to be good."""

import argparse
import os
import signal
import sys
import threading
from contextlib import suppress

_EXIT_SECONDS = 15


def _seconds(text: str) -> float:
    with suppress(ValueError):
        if 0 < float(text) <= 86400:
            return float(text)
    raise argparse.ArgumentTypeError(f"must be a number of seconds above 0 and up to 86400, but is {text!r}")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="rollout", description="A rollout engine for RL trainers.")
    summary = "Check each node of a Ray cluster, and run a real collective. Exits with 1 on a failure."
    doctor = parser.add_subparsers(required=True).add_parser("doctor", help=summary, description=summary)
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
    return parser


def main() -> None:
    arguments = _parser().parse_args()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        from .doctor.command import Doctor

        status = Doctor(arguments.timeout, arguments.share_gpus_for_tests).run(arguments.address, arguments.devices)
    except KeyboardInterrupt:
        status = 130
    # Ray's exit handler would wait for a cluster that does not answer.
    last_resort = threading.Timer(_EXIT_SECONDS, os._exit, [status])
    last_resort.daemon = True
    last_resort.start()
    sys.exit(status)


if __name__ == "__main__":
    main()

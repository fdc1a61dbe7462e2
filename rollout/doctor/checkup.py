"""What a node has, and what is wrong with that."""

import os
import platform
import shutil
from collections import defaultdict
from collections.abc import Iterator
from importlib import metadata
from typing import NamedTuple

import ray
import torch

from ..cluster.gpus import Gpu, Unusable, inventory
from ..distributed.process_group import library_version, on_wsl

_GIB = 1 << 30
_MUST_AGREE = {"Python": 2, "ray": 3, "torch": 3, "NCCL": 3, "rollout": 3}
"""How many parts of the version: past them, pickles and the groups' protocols stay the same."""
_SHOULD_AGREE = {"triton": 3, "transformers": 3, "CUDA": 2}


class Finding(NamedTuple):
    problem: str
    remedy: str
    fails: bool = True
    """Else it is a warning."""


class Facts(NamedTuple):
    gpus: list[Gpu]
    fake: bool
    driver: str | None
    versions: dict[str, str | None]
    shm: tuple[int, int] | None
    """The size and the free space."""
    wsl: bool
    settings: dict[str, str]
    nvml_error: str | None = None

    @property
    def usable_gpus(self) -> list[str]:
        return [gpu for gpu in self.gpus if not isinstance(gpu, Unusable)]


def _installed(distribution: str) -> str | None:
    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return None


def own_versions() -> dict[str, str | None]:
    return {
        "Python": platform.python_version(),
        "torch": str(torch.__version__),
        "CUDA": torch.version.cuda,
        "NCCL": library_version("nccl").split()[-1] if torch.distributed.is_nccl_available() else None,
        "triton": _installed("triton"),
        "ray": ray.__version__,
        "transformers": _installed("transformers"),
        "rollout": _installed("rollout-actor"),
    }


def own_facts() -> Facts:
    """CUDA is not touched."""
    shm = shutil.disk_usage("/dev/shm") if os.path.isdir("/dev/shm") else None
    found, driver, nvml_error = inventory()
    return Facts(
        gpus=found,
        fake=bool(os.environ.get("ROLLOUT_FAKE_GPUS")),
        driver=driver,
        versions=own_versions(),
        shm=(shm.total, shm.free) if shm else None,
        wsl=on_wsl(),
        settings={name: os.environ[name] for name in sorted(os.environ) if name.startswith(("NCCL_", "GLOO_"))},
        nvml_error=nvml_error,
    )


def describe(facts: Facts) -> dict[str, str]:
    note = " (fake: computes on the CPU)" if facts.fake else ""
    return {
        **({f"GPU {index}": f"{uuid}{note}" for index, uuid in enumerate(facts.gpus)} or {"GPUs": "none"}),
        "driver": facts.driver or "none",
        "versions": ", ".join(f"{name} {version or 'none'}" for name, version in facts.versions.items()),
        "/dev/shm": f"{facts.shm[0] / _GIB:.2f} GiB, {facts.shm[1] / _GIB:.2f} GiB free" if facts.shm else "none",
        "WSL2": "yes" if facts.wsl else "no",
        "settings": " ".join(f"{name}={value}" for name, value in facts.settings.items()) or "no NCCL_* or GLOO_*",
    }


def judge(facts: Facts, counted_by_ray: float) -> Iterator[Finding]:
    real, versions = 0 if facts.fake else len(facts.usable_gpus), facts.versions
    for index, gpu in enumerate(facts.gpus):
        if isinstance(gpu, Unusable):
            yield Finding(
                f"GPU {index} cannot be used: {gpu}",
                "run nvidia-smi there, and look for Xid errors in dmesg; until it is repaired, leave the GPU out of "
                "CUDA_VISIBLE_DEVICES where Ray starts",
            )
    if facts.nvml_error:
        yield Finding(
            f"no GPU can be used, since NVML fails: {facts.nvml_error}",
            "run nvidia-smi there; after a driver update, reboot; restart a container that has lost its GPUs",
        )
    elif counted_by_ray > len(facts.gpus):
        yield Finding(
            f"Ray counts {counted_by_ray:g} GPUs, but the driver has {len(facts.gpus)}",
            "run nvidia-smi there; give a container its GPUs (--gpus all); restart Ray with the right --num-gpus",
        )
    if real and not (versions["CUDA"] and versions["NCCL"]):
        yield Finding(
            f"it has {real} GPUs, but torch {versions['torch']} was built without CUDA or NCCL",
            f"install a CUDA build of torch that driver {facts.driver} supports",
        )
    for name in ["transformers", "triton"] if real else ["transformers"]:
        if not versions[name]:
            yield Finding(f"{name} is not installed", f"pip install {name} for the Python that runs Ray there")
    if real and (free := facts.shm[1] if facts.shm else 0) < _GIB:
        yield Finding(
            f"/dev/shm has {free >> 20} MiB free, and NCCL needs 1 GiB between the GPUs of a node",
            "give a container more (--shm-size, or an emptyDir in memory); delete what dead processes left there; "
            "set NCCL_SHM_DISABLE=1",
            fails=real > 1 and facts.settings.get("NCCL_SHM_DISABLE") != "1",
        )
    if facts.wsl:
        yield Finding(
            "it runs under WSL2, where NCCL often fails to start",
            "set NCCL_CUMEM_ENABLE=0 and NCCL_CUMEM_HOST_ENABLE=0, and then NCCL_P2P_DISABLE=1; update the "
            "Windows driver",
            fails=False,
        )


def compare(versions: dict[str, dict[str, str | None]]) -> Iterator[Finding]:
    """`versions` has those of each place, by its name."""
    for name, parts in (_MUST_AGREE | _SHOULD_AGREE).items():
        places = defaultdict(list)
        for place, installed in versions.items():
            if version := installed[name]:
                places[".".join(version.partition("+")[0].split(".")[:parts])].append(place)
        if len(places) > 1:
            listing = "; ".join(f"{version} on {', '.join(where)}" for version, where in places.items())
            effect = "so they cannot work together" if name in _MUST_AGREE else "so their results may differ"
            package = "build of torch" if name in ("NCCL", "CUDA") else name
            yield Finding(
                f"the nodes differ in {name}, {effect}: {listing}",
                f"install the same {package} everywhere, and restart Ray",
                fails=name in _MUST_AGREE,
            )

"""Fits verl to a test machine. verl imports this in each of its processes, through `VERL_USE_EXTERNAL_MODULES`."""

import os
import types

import torch
from torch import distributed as dist
from torch.distributed.fsdp import _init_utils
from verl.plugin.platform.platform_cuda import PlatformCUDA
from verl.plugin.platform.platform_manager import PlatformRegistry


class _CpuId(str):
    """verl passes its device's id to `Tensor.to`, and also writes it after "cpu:"."""

    def __format__(self, _):
        return "0"


def _cpu_module():
    module = types.ModuleType("cpu")
    vars(module).update(vars(torch.cpu))
    for name in ("memory_allocated", "memory_reserved", "max_memory_allocated", "max_memory_reserved", "empty_cache"):
        setattr(module, name, lambda: 0)
    module.mem_get_info, module.get_device_name = lambda: (0, 0), lambda: "CPU"
    module.get_rng_state, module.set_rng_state = torch.get_rng_state, torch.set_rng_state
    return module


@PlatformRegistry.register(platform="cpu")
class Cpu(PlatformCUDA):
    """verl has no platform for the CPU. This one takes Ray's GPUs, which are fake, and computes without them."""

    device_name, device_module = "cpu", _cpu_module()

    def is_available(self):
        return True

    def current_device(self):
        return _CpuId("cpu")

    def communication_backend_name(self):
        return "gloo"

    def set_allocator_settings(self, settings):
        pass


if "WG_BACKEND" in os.environ:  # one of verl's GPU workers
    # The store that verl would start listens on every interface.
    os.environ["DIST_INIT_METHOD"] = store = f"file://{os.environ['TESTS_VERL_HOME']}/store-{os.environ['MASTER_PORT']}"
    if os.environ["VERL_PLATFORM"] == "cpu":  # verl would name the CPU's backend twice, which torch refuses
        dist.init_process_group("gloo", store, rank=int(os.environ["RANK"]), world_size=int(os.environ["WORLD_SIZE"]))
        _init_utils._check_module_states_for_sync_module_states = lambda states: None  # it insists on a GPU
    else:  # NCCL takes a GPU twice only if it believes the processes to be on different hosts
        os.environ["NCCL_HOSTID"] = f"verl-{os.getpid()}"

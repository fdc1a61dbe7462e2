"""What OpenRLHF's trainer needs to run on one GPU, or on none. Python imports this as each of its processes starts.

Nothing here changes OpenRLHF's code or the engine's.
"""

import json
import os
import socket
import sys
import types


def share_one_gpu():
    """Each GPU that Ray counts is the same one, and NCCL takes the processes on it for different hosts."""
    if "RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES" not in os.environ:  # else the worker has been given its GPU
        count = json.loads(os.environ["RAY_OVERRIDE_RESOURCES"])["GPU"]
        os.environ["CUDA_VISIBLE_DEVICES"] = ",".join([os.environ.get("TESTS_GPU", "0")] * count)
    os.environ["NCCL_HOSTID"] = f"worker-{os.getpid()}"


def stand_in_for_flash_attn():
    """OpenRLHF always imports these names, but calls them only for packed samples."""
    for path, names in {
        "flash_attn.bert_padding": ["index_first_axis", "pad_input", "rearrange", "unpad_input"],
        "flash_attn.utils.distributed": ["all_gather"],
    }.items():
        sys.modules[path] = types.ModuleType(path)
        vars(sys.modules[path]).update(dict.fromkeys(names))


def keep_the_store_on_loopback(torch):
    """DeepSpeed's store would listen on every interface. It shares the socket of an earlier one on its port."""
    init_process_group, stores = torch.distributed.init_process_group, []

    def init_on_loopback(*args, **kwargs):
        if os.environ["RANK"] == "0":
            host, port = "127.0.0.1", int(os.environ["MASTER_PORT"])
            fd = socket.create_server((host, port)).detach()
            stores.append(torch.distributed.TCPStore(host, port, None, True, multi_tenant=True, master_listen_fd=fd))
        return init_process_group(*args, **kwargs)

    torch.distributed.init_process_group = init_on_loopback


class Cpu(str):
    """OpenRLHF moves tensors to the current device, and also writes it after `cuda:` in a name that it never uses."""

    def __format__(self, _):
        return "0"


def stand_in_for_cuda(torch):
    from torch.distributed import device_mesh

    init_device_mesh, uuid = device_mesh.init_device_mesh, os.environ["ROLLOUT_FAKE_GPUS"].removeprefix("GPU-")
    device_mesh.init_device_mesh = lambda _, *args, **kwargs: init_device_mesh("cpu", *args, **kwargs)
    torch.cuda.current_device = lambda: Cpu("cpu")
    torch.cuda.get_device_properties = lambda _: types.SimpleNamespace(uuid=uuid)
    torch.cuda.set_device = torch.cuda.synchronize = torch.cuda.current_stream = lambda *_: None


class BeforeTheTrainer:
    """An import hook that finds nothing. The engines' processes never import OpenRLHF's models."""

    def find_spec(self, name, *_):
        if name == "openrlhf.models":
            import torch

            stand_in_for_flash_attn()
            keep_the_store_on_loopback(torch)
            if "ROLLOUT_FAKE_GPUS" in os.environ:
                stand_in_for_cuda(torch)


if sys.argv[0].endswith("/workers/default_worker.py"):
    share_one_gpu()
sys.meta_path.insert(0, BeforeTheTrainer())

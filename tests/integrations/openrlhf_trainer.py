"""The trainer's side of OpenRLHF's protocol, on torch's own calls. Only its store differs, by keeping to loopback."""

import os
import socket
from datetime import timedelta

import ray
import torch
from torch import distributed as dist
from torch.distributed import distributed_c10d
from torch.multiprocessing.reductions import reduce_tensor

HOST = "127.0.0.1"
ON_GPU = torch.cuda.is_available()


def loopback_store():
    """Any later multi-tenant store on its port, such as that of `tcp://`, shares its socket."""
    listener = socket.create_server((HOST, 0))
    port = listener.getsockname()[1]
    return dist.TCPStore(HOST, port, None, True, multi_tenant=True, master_listen_fd=listener.detach())


def init_process_group(backend, address, world_size, rank, group_name):
    """A group beside the default one."""
    timeout = timedelta(minutes=2)
    store, *_ = next(dist.rendezvous(address, rank, world_size, timeout=timeout))
    store = dist.PrefixStore(group_name, store)
    group, _ = distributed_c10d._new_process_group_helper(
        world_size, rank, [], dist.Backend(backend), store, group_name=group_name, timeout=timeout
    )
    distributed_c10d._world.pg_group_ranks[group] = {member: member for member in range(world_size)}
    return group


@ray.remote(num_cpus=0)
class Trainer:
    def __init__(self):
        os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1", NCCL_CUMEM_ENABLE="0")
        os.environ["NCCL_HOSTID"] = f"trainer-{os.getpid()}"  # so that NCCL accepts the engine's GPU twice
        self.device, self.groups = "cuda" if ON_GPU else "cpu", 0

    def join(self, engines, ranks=1, backend="nccl" if ON_GPU else "gloo", use_ray=False):
        """Ray's groups keep their name, as OpenRLHF's does. torch would not take a name twice."""
        self.engines, self.store, self.groups = engines, loopback_store(), self.groups + 1
        size, name = len(engines) * ranks + 1, "weights" if use_ray else f"weights-{self.groups}"
        if use_ray and backend == "nccl":  # Ray keeps the name taken after its trainer has gone
            name += f"-{os.getpid()}"
        joining = [
            engine.init_process_group.remote(
                HOST, self.store.port, 1 + i * ranks, size, name, backend=backend, use_ray=use_ray
            )
            for i, engine in enumerate(engines)
        ]
        self.broadcast = (self._ray_group if use_ray else self._torch_group)(size, name, backend)
        ray.get(joining)

    def bind_default_group(self):
        """As DeepSpeed does with several ranks."""
        dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1, device_id=torch.device("cuda", 0))

    def join_unbound(self, engines):
        default = dist.group.WORLD
        bound, default.bound_device_id = default.bound_device_id, None
        self.join(engines)
        default.bound_device_id = bound

    def send(self, weights):
        """Goes on after an error, and returns each weight's."""
        errors = []
        for name, value in weights:
            calls = [e.update_weight.remote(name, dtype=value.dtype, shape=value.shape) for e in self.engines]
            self.broadcast(value.to(self.device))
            errors.append(_error_of(calls))
        return errors

    def send_without_waiting(self, weights):
        calls = [e.update_weight.remote(name, w.dtype, w.shape) for name, w in weights for e in self.engines]
        for _, value in weights:
            self.broadcast(value.to(self.device))
        ray.get(calls)

    def share(self, engines, weights, gpus):
        """Over CUDA IPC; without a GPU the handles carry the bytes. Returns the bytes that stay held afterwards."""
        before = torch.cuda.memory_allocated() if ON_GPU else 0
        for name, value in weights:
            copy = value.to(self.device)
            for engine in engines:
                handles = {gpu.removeprefix("GPU-"): reduce_tensor(copy) for gpu in gpus}
                ray.get(engine.update_weight_cuda_ipc.remote(name, value.dtype, value.shape, ipc_handles=handles))
            copy.zero_()
        del copy
        if ON_GPU:
            torch.cuda.ipc_collect()
        return torch.cuda.memory_allocated() - before if ON_GPU else 0

    def share_one_buffer(self, engine, weights, gpu):
        """Each weight is written late, to the same memory, at an offset that is not aligned, and requires grad."""
        weights = [(name, value.to(self.device)) for name, value in weights]
        buffer = torch.zeros(1 + max(value.numel() for _, value in weights), device=self.device)
        for name, value in weights:
            if ON_GPU:
                torch.cuda._sleep(50_000_000)
            shared = buffer[1:][: value.numel()].view_as(value).copy_(value).detach().requires_grad_()
            handles = {gpu.removeprefix("GPU-"): reduce_tensor(shared)}
            ray.get(engine.update_weight_cuda_ipc.remote(name, value.dtype, value.shape, ipc_handles=handles))

    def _torch_group(self, size, name, backend):
        group = init_process_group(backend, f"tcp://{HOST}:{self.store.port}", size, 0, name)
        return lambda tensor: dist.broadcast(tensor, 0, group=group)

    def _ray_group(self, size, name, backend):
        from ray.util import collective
        from ray.util.collective.collective_group import torch_gloo_collective_group

        torch_gloo_collective_group.get_address_and_port = lambda: (HOST, self.store.port)
        if collective.is_group_initialized(name):
            collective.destroy_collective_group(name)
        collective.init_collective_group(size, 0, backend, name)
        return lambda tensor: collective.broadcast(tensor.cpu() if backend == "gloo" else tensor, 0, name)


def _error_of(calls):
    try:
        ray.get(calls)
    except ray.exceptions.RayTaskError as error:
        return error.cause

"""Trainers that speak vLLM's protocol: vLLM 0.26's own code over NCCL, and one of ours over gloo for the CPU.

Run as a program, it makes one, and calls the methods that come as lines of JSON on a file descriptor.
"""

import contextlib
import ctypes
import faulthandler
import json
import os
import pickle
import re
import socket
import sys
import time
from datetime import timedelta

import requests
import torch
from safetensors.torch import load_file
from torch import distributed as dist

from rollout.common.deadline import Deadline, in_thread
from rollout.distributed.process_group import Channel, GroupInitInfo

from ...processes import free_port, python

HOST, SECONDS = "127.0.0.1", 60
ANSWER = "answer: "


class UniqueId(ctypes.Structure):
    _fields_ = [("internal", ctypes.c_byte * 128)]


class Refused(Exception):
    """Its text starts with the status."""


def call(url, route, body=None, method="POST"):
    response = requests.request(method, url + route, json=body, timeout=SECONDS)
    if not response.ok:
        raise Refused(f"{response.status_code} {response.json()['error']['message']}")
    return response.json()


def get(url, route):
    return call(url, route, method="GET")


def metric(url, name):
    """Its sum over the replicas, read as TRL reads it."""
    values = re.findall(rf"^{name}\{{.*\}} (\S+)", requests.get(f"{url}/metrics").text, re.MULTILINE)
    assert values, name
    return sum(map(float, values))


def announcement(weights):
    return {
        "names": list(weights),
        "dtype_names": [str(tensor.dtype).removeprefix("torch.") for tensor in weights.values()],
        "shapes": [list(tensor.shape) for tensor in weights.values()],
    }


def pack(tensors, layout, size):
    """The bytes of each broadcast."""
    raw = [tensor.contiguous().flatten().view(torch.uint8).numpy().tobytes() for tensor in tensors if tensor.numel()]
    if layout == "aligned":
        stream, real, size = bytearray(), bytearray(), size // 16 * 16
        for data in raw:
            padding = bytes(-len(stream) % 16)
            stream += padding + data
            real += padding + b"\1" * len(data)
        starts = range(0, len(stream), size)
        return [bytes(stream[start:][: len(real[start : start + size].rstrip(b"\0"))]) for start in starts]
    chunks = []
    for data in raw:
        if layout == "concatenated" and chunks and len(chunks[-1]) <= size:
            chunks[-1] += data
        else:
            chunks.append(data)
    return chunks


def open_store(port, world_size):
    """As vLLM opens it. It returns once a client has connected for every other rank."""
    listener = socket.create_server((HOST, port))
    options = {"master_listen_fd": listener.detach(), "use_libuv": False, "timeout": timedelta(seconds=SECONDS)}
    return dist.TCPStore(HOST, port, world_size, is_master=True, **options)


class Trainer:
    """Like TRL's client, it reads the answer to a request only after it has broadcast."""

    def connect(self, url, port=None, **fields):
        self.url, self.init_info = url, fields
        size = get(url, "/get_world_size")["world_size"] + 1
        self.init_info |= {"master_address": HOST, "master_port": port or free_port(), "rank_offset": 1}
        self.init_info |= {"world_size": size}
        answer = in_thread(call, url, "/init_weight_transfer_engine", {"init_info": self.init_info})
        self.form_group()
        answer.result()

    def send(self, weights, **fields):
        answer = self.announce(weights, **fields)
        self.broadcast(weights, **fields)
        answer.result()

    def announce(self, weights, **fields):
        return in_thread(call, self.url, "/update_weights", {"update_info": announcement(weights) | fields})

    def update(self, weights, version=None, **fields):
        call(self.url, "/start_weight_update")
        self.send(self.read(weights), **fields)
        return call(self.url, "/finish_weight_update", {"weight_version": version})["weight_version"]

    def stall_halfway(self, weights):
        call(self.url, "/start_weight_update")
        items = list(self.read(weights).items())
        self.send(dict(items[:2]))
        self.announce(dict(items[2:]))
        self.broadcast(dict(items[2:4]))
        time.sleep(0.2)  # makes it likely that the workers are inside the next broadcast

    def read(self, weights):
        return load_file(weights, self.device) if isinstance(weights, str) else weights


class GlooTrainer(Trainer):
    device = "cpu"

    def __init__(self, layout="concatenated"):
        self.layout, self.channel = layout, None

    def connect(self, url, **fields):
        super().connect(url, backend="gloo", **fields)

    def form_group(self):
        port, size, unique_id = self.init_info["master_port"], self.init_info["world_size"], os.urandom(128)
        (store := open_store(port, size)).set("broadcast_from/0/0", pickle.dumps(UniqueId.from_buffer_copy(unique_id)))
        self.channel = Channel(GroupInitInfo(unique_id.hex(), "gloo", HOST, port, 0, size), torch.device("cpu"), store)
        self.channel.connect(Deadline(SECONDS), lambda: None)

    def broadcast(self, weights, **fields):
        fields = self.init_info | fields
        layout = self.layout if fields.get("packed") else "separate"
        for chunk in pack(weights.values(), layout, fields.get("packed_buffer_size_bytes", 1 << 30)):
            self.channel.start(torch.frombuffer(bytearray(chunk), dtype=torch.uint8), Deadline(SECONDS))
            self.channel.finish(Deadline(SECONDS), lambda: None)

    def close(self):
        if self.channel:
            self.channel.close()


class VllmTrainer(Trainer):
    device = "cuda"

    def __init__(self):
        from vllm.distributed.weight_transfer.nccl_engine import NCCLWeightTransferEngine

        self.vllm = NCCLWeightTransferEngine
        torch.zeros(1, device="cuda")

    def form_group(self):
        self.group = self.vllm.trainer_init(self.init_info)
        assert not self.group.disabled, "vLLM has not found NCCL"

    def broadcast(self, weights, **fields):
        self.vllm.trainer_send_weights(iter(weights.items()), {"group": self.group, **fields})
        torch.cuda.synchronize()


@contextlib.contextmanager
def trainer_process(kind, **variables):
    """Gives a function that calls a method of that trainer, and has the process as its attribute."""
    commands, ours = os.pipe()
    with (
        python("-m", __name__, kind.__name__, commands, fds=[commands], **variables) as process,
        open(ours, "w") as pipe,
    ):
        os.close(commands)

        def read_answer():
            for line in process.stdout:
                if line.startswith(ANSWER):
                    return json.loads(line.removeprefix(ANSWER))
                print(line, end="")
            raise EOFError("the trainer has ended; its traceback is in the captured stderr")

        def run(method, *arguments, **named):
            print(json.dumps([method, arguments, named]), file=pipe, flush=True)
            refusal, result = in_thread(read_answer).result(SECONDS + 10)
            if refusal:
                raise Refused(refusal)
            return result

        run.process = process
        yield run


def main(kind, commands):
    trainer = globals()[kind]()
    with open(int(commands)) as lines:
        for method, arguments, named in map(json.loads, lines):
            faulthandler.dump_traceback_later(20)
            try:
                answer = None, getattr(trainer, method)(*arguments, **named)
            except Refused as error:
                answer = str(error), None
            faulthandler.cancel_dump_traceback_later()
            print(f"\n{ANSWER}{json.dumps(answer)}", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])

"""Hosts as trainers and clusters name them. Everything here stays on loopback."""

import contextlib
import socket

import pytest
import torch

from rollout.common.deadline import Deadline, in_thread
from rollout.distributed.network import listen, open_store, own_address_towards
from rollout.distributed.process_group import Channel, GroupInitInfo
from rollout.weight_sync.control_socket import ControlListener, connect_to

NAMES = {"six.test": ["::1"], "both.test": ["::1", "127.0.0.1"], "unknown.test": []}


@pytest.fixture(autouse=True)
def names(monkeypatch):
    """Stands in for DNS."""
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        pytest.skip("needs IPv6 on loopback")
    resolve = socket.getaddrinfo

    def look_up(host, *args, **options):
        if found := [entry for address in NAMES.get(host, [host]) for entry in resolve(address, *args, **options)]:
            return found
        raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")

    monkeypatch.setattr(socket, "getaddrinfo", look_up)


@pytest.mark.parametrize(
    ("host", "address"),
    [("six.test", "::1"), ("[::1]", "::1"), ("::1%1", "::1"), ("both.test", "127.0.0.1"), ("", "127.0.0.1")],
)
def test_a_host_is_reached_in_a_family_that_it_has(host, address):
    assert own_address_towards(host, 1) == address
    with listen(host) as listener:
        assert listener.getsockname()[0] == address
    assert open_store(host).add("calls", 1) == 1
    with contextlib.closing(ControlListener(host)) as listener, connect_to(listener.address, 3, Deadline(10)):
        assert list(listener.admit({3: "a rank"}, Deadline(10), lambda: None)) == [3]


def test_a_name_that_does_not_resolve_is_named():
    with pytest.raises(ConnectionError, match="cannot resolve the host name 'unknown.test'"):
        own_address_towards("unknown.test", 1)


def test_a_group_forms_over_ipv6(monkeypatch):
    monkeypatch.delenv("GLOO_SOCKET_IFNAME", raising=False)
    store, deadline = open_store("[::1]"), Deadline(30)
    init_infos = [GroupInitInfo("six", "gloo", "[::1]", store.port, rank, 2) for rank in range(2)]
    channels = [Channel(own, torch.device("cpu"), None if own.rank else store) for own in init_infos]
    deadline.results([in_thread(channel.connect, deadline, lambda: None) for channel in channels], "the group")
    for channel in channels:
        channel.close()

import threading

import pytest

from rollout import Engine, PlacementError
from rollout.device import host_memory

from ..models import assert_matches_oracle, fixed

GROUPS = {
    "v2": ("0::/pod/job", "", ("memory.max", "memory.current", "inactive_file"), "max"),
    "v1": (
        "4:memory:/pod/job",
        "memory",
        ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
        2**63,
    ),
}


@pytest.fixture(params=GROUPS)
def container(request, tmp_path, monkeypatch):
    """Sets the figures of the control group above this process's own, which has no limit."""
    line, controller, (limit, usage, cache), unlimited = GROUPS[request.param]
    (tmp_path / "own").write_text(f"3:cpuset:/\n{line}\n")
    monkeypatch.setattr(host_memory, "_OWN_GROUPS", tmp_path / "own")
    monkeypatch.setattr(host_memory, "_GROUPS", tmp_path)

    def write(most, used, cached=0, group="pod"):
        (folder := tmp_path / controller / group).mkdir(parents=True, exist_ok=True)
        for name, text in {limit: most, usage: used, "memory.stat": f"anon 5\n{cache} {cached}"}.items():
            (folder / name).write_text(f"{text}\n")

    write(unlimited, 0, group="pod/job")
    return write


def test_a_container_s_limit_counts_and_its_page_cache_does_not(container):
    container(1000, 700, cached=50)
    assert host_memory.free_host_bytes() == 350


def test_a_sleep_that_would_pass_the_limit_leaves_the_engine_awake(container, folder, model, device):
    with Engine(folder, device=device, max_num_seqs=4, kv_cache_bytes=1 << 20) as engine:
        container(1 << 30, (1 << 30) - 1000)
        with pytest.raises(PlacementError, match="container has 0.00 left; try keep_weights=False"):
            engine.sleep()
        assert_matches_oracle(model, engine.generate([[5, 6]], fixed(4)))
        engine.sleep(keep_weights=False)


def test_two_workers_cannot_count_on_the_same_free_memory(container):
    def second():
        with pytest.raises(PlacementError), host_memory.taking_host_memory(600, seconds=60):
            pass
        refused.set()

    container(1000, 0)
    refused, other = threading.Event(), threading.Thread(target=second)
    with host_memory.taking_host_memory(600, seconds=60):
        other.start()
        other.join(0.3)
        container(1000, 600)
    assert refused.wait(60)

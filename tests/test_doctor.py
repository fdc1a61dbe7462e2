import re
import shlex
import subprocess
import sys
import time
import uuid
from typing import NamedTuple

import psutil
import pynvml
import pytest

from rollout.cluster import gpus
from rollout.doctor import checkup

from . import nvml
from .clusters import live_actors
from .manual.pages import code_of
from .processes import PATH, ROOT, free_port, python
from .waiting import wait_for

WITH_STDERR = "import os, runpy; os.dup2(1, 2); runpy.run_module('rollout', run_name='__main__')"
HEALTHY = checkup.Facts(
    gpus=["GPU-0", "GPU-1"],
    fake=False,
    driver="580.1",
    versions=checkup.own_versions() | {"torch": "2.11.0", "CUDA": "13.0", "NCCL": "2.28.9", "triton": "3.6.0"},
    shm=(8 << 30, 8 << 30),
    wsl=False,
    settings={},
)


class Visit(NamedTuple):
    output: str
    failures: list[str]
    """Each with its advice."""

    def failure(self, *words):
        matches = [failure for failure in self.failures if all(word in failure for word in words)]
        assert len(matches) == 1, self.output
        return matches[0]


def doctor(*arguments, **variables):
    """Runs the command, and checks what holds for every run."""
    variables = {"RAY_ADDRESS": "", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", **variables}
    with python("-c", WITH_STDERR, "doctor", *arguments, **variables) as process:
        output = process.stdout.read()
        status = process.wait()
    failures = re.findall(r"^FAIL .*\n +Try: \w.*", output, re.MULTILINE)
    assert f"Failures: {len(failures)}." in output and status == bool(failures), output
    assert "Traceback" not in output and 'File "' not in output, output
    return Visit(output, failures)


def test_help_imports_neither_torch_nor_ray():
    command = [sys.executable, "-X", "importtime", "-m", "rollout", "doctor", "--help"]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True)
    assert "--devices" in result.stdout
    assert not {"torch", "ray"} & set(result.stderr.split())


@pytest.mark.parametrize("timeout", ["0", "nan", "inf", "soon"])
def test_a_bad_timeout_is_a_usage_error(timeout):
    command = [sys.executable, "-m", "rollout", "doctor", "--timeout", timeout]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 2 and "number of seconds" in result.stderr


def test_one_gpu_on_a_local_ray_is_tried_alone_and_no_process_stays():
    mark = uuid.uuid4().hex
    visit = doctor(ROLLOUT_FAKE_GPUS="GPU-only", CUDA_VISIBLE_DEVICES="", NCCL_MARK=mark)
    assert not visit.failures, visit.output
    for words in ("a local Ray", f"NCCL_MARK={mark}", "computes on GPU-only", "OK    gloo among 2", "was not tested"):
        assert words in visit.output
    wait_for(lambda: all(mark not in str(process.info) for process in psutil.process_iter(["environ"])))


@pytest.mark.gpu
def test_nccl_runs_twice_on_one_gpu():
    visit = doctor("--devices", "0", "0", "--share-gpus-for-tests")
    assert not visit.failures, visit.output
    assert f"rank 1    {gpus.inventory()[0][0]}" in visit.output
    assert "OK    nccl among 2" in visit.output and "not tested" not in visit.output


def test_an_unreachable_cluster_is_named():
    address = f"127.0.0.1:{free_port()}"
    assert "ray status" in doctor(RAY_ADDRESS=address).failure(address, "refused")


def test_every_gpu_of_every_node_takes_part(cluster):
    visit = doctor("--address", cluster.address)
    assert not visit.failures, visit.output
    for words in (f"Cluster: {cluster.address}", f"Node {cluster.b}", "GPU 1     GPU-b1", "GiB free", "WSL2"):
        assert words in visit.output
    assert f"torch {checkup.own_versions()['torch']}" in visit.output
    assert "OK    gloo among 4" in visit.output and "NCCL between GPUs was not tested" in visit.output
    wait_for(lambda: not live_actors())


@pytest.mark.slow
def test_a_client_hears_of_each_bad_device_and_the_good_ones_are_still_tried(cluster):
    devices = ["0", "7", f"GPU-b1@{cluster.b}", "GPU-a0", "gpu", "0@nowhere", "cpu"]
    visit = doctor("--address", cluster.client_address, "--devices", *devices)
    assert len(visit.failures) == 5, visit.output
    visit.failure(f"device 7 of node {cluster.a}", "device 7 does not exist", "has 2 GPUs")
    visit.failure("FAIL  device GPU-a0", "the same GPU", "--share-gpus-for-tests")
    visit.failure("device gpu", "none of")
    visit.failure("device 0@nowhere", "matches 0")
    visit.failure("device cpu", "cannot mix")
    assert f"rank 1    GPU-b1 of node {cluster.b}" in visit.output and "OK    gloo among 2" in visit.output
    wait_for(lambda: not live_actors())


@pytest.mark.slow
@pytest.mark.parametrize("line", "".join(code_of("troubleshooting", "sh")).splitlines())
def test_the_manual_s_commands(cluster, line):
    for written, ours in (
        ("ray://head:10001", cluster.client_address),
        ("@a", f"@{cluster.a}"),
        ("@b", f"@{cluster.b}"),
    ):
        line = re.sub(f"{written}(?= |$)", ours, line)
    words = shlex.split(line, comments=True)
    assert words[:2] == ["rollout", "doctor"]
    assert "--address" not in line.replace(f"--address {cluster.client_address} ", ""), "it would dial another host"
    visit = doctor(*words[2:], ROLLOUT_FAKE_GPUS="GPU-0,GPU-1", CUDA_VISIBLE_DEVICES="")
    assert not visit.failures and "OK    gloo among 2" in visit.output, visit.output


@pytest.mark.slow
def test_a_collective_past_its_deadline_fails(cluster):
    visit = doctor("--address", cluster.address, "--devices", "cpu", f"cpu@{cluster.b}", "--timeout", "0.0001")
    assert "raise --timeout" in visit.failure(f"rank 1 on cpu of node {cluster.b}")
    wait_for(lambda: not live_actors())


@pytest.mark.slow
def test_the_faults_of_sick_nodes_are_all_found_in_one_run(cluster, tmp_path):
    def node_with(name, files, count=0, **variables):
        for path, text in files.items():
            (tmp_path / name / path).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name / path).write_text(text)
        return cluster.add_node(name, count, {"PYTHONPATH": f"{tmp_path / name}:{PATH}", **variables})

    bare = node_with("bare", {"sitecustomize.py": "import sys; sys.modules['rollout'] = None"})
    driver = nvml.variables(tmp_path / "sick", ["GPU-unusable", "handle"])
    sick = node_with("sick", {"transformers-4.0.dist-info/METADATA": "Version: 4.0"}, 3, **driver)
    deaf = node_with("deaf", {}, 1, GLOO_SOCKET_IFNAME="nowhere0")
    try:
        start = time.monotonic()
        devices = ["0", f"0@{deaf}", f"0@{sick}", f"cpu@{bare}"]
        visit = doctor("--address", cluster.address, "--devices", *devices, "--timeout", "500")
        assert time.monotonic() - start < 250, "the healthy rank was left to wait"
        wait_for(lambda: not live_actors())
    finally:
        for node in (bare, sick, deaf):
            cluster.remove_node(node)
    visit.failure(f"FAIL  node {bare}", "cannot run rollout: ModuleNotFoundError", "install rollout")
    visit.failure(f"device cpu of node {bare}")
    visit.failure(f"node {sick}", "Ray counts 3 GPUs, but the driver has 2")
    visit.failure(f"node {sick}", "GPU 1 cannot be used", "GPU is lost")
    visit.failure(f"rank 2 on GPU-unusable of node {sick}", "cannot use", "nvidia-smi")
    visit.failure(f"rank 1 on GPU-deaf0 of node {deaf}", "nowhere0", "set GLOO_SOCKET_IFNAME")
    assert re.search(f"WARN .* transformers.* 4.0 on node {sick}", visit.output)


@pytest.mark.parametrize(
    ("changes", "words", "fails"),
    [
        ({"shm": (8 << 30, 64 << 20)}, "64 MiB free", True),
        ({"shm": None}, "0 MiB free", True),
        ({"shm": (64 << 20, 64 << 20), "gpus": ["GPU-0"]}, "64 MiB free", False),
        ({"shm": (64 << 20, 64 << 20), "settings": {"NCCL_SHM_DISABLE": "1"}}, "64 MiB free", False),
        ({"wsl": True}, "WSL2", False),
        ({"versions": HEALTHY.versions | {"CUDA": None}}, "without CUDA", True),
        ({"versions": HEALTHY.versions | {"triton": None}}, "triton is not installed", True),
    ],
)
def test_what_is_wrong_with_a_node(changes, words, fails):
    (finding,) = checkup.judge(HEALTHY._replace(**changes), 1)
    assert words in finding.problem and finding.remedy and finding.fails == fails


@pytest.mark.parametrize(
    ("failure", "usable", "problems"),
    [
        (None, ["GPU-1"], ["GPU 0 .* GPU is lost", "GPU 2 .* GPU is lost"]),
        (pynvml.NVML_ERROR_UNKNOWN, [], ["NVML fails: Unknown Error"]),
        (pynvml.NVML_ERROR_DRIVER_NOT_LOADED, [], []),
        (pynvml.NVML_ERROR_LIBRARY_NOT_FOUND, [], []),
    ],
)
def test_nvml_s_errors_are_reported_unless_there_is_no_driver(monkeypatch, failure, usable, problems):
    for name, function in nvml.driver(["handle", "GPU-1", "uuid"], failure).items():
        monkeypatch.setattr(pynvml, name, function)
    facts = checkup.own_facts()._replace(versions=HEALTHY.versions, shm=HEALTHY.shm, wsl=False)
    assert facts.usable_gpus == usable and checkup.describe(facts).get("GPU 1") == (usable or [None])[0]
    for problem, finding in zip(problems, checkup.judge(facts, 0), strict=True):
        assert re.search(problem, finding.problem) and finding.fails


def test_fake_gpus_need_neither_cuda_nor_shared_memory():
    facts = HEALTHY._replace(fake=True, shm=None, versions=HEALTHY.versions | {"CUDA": None, "NCCL": None})
    assert not list(checkup.judge(facts, 2))


@pytest.mark.parametrize(
    ("name", "first", "second", "verdicts"),
    [
        ("torch", "2.11.0", "2.13.0", [True]),
        ("torch", "2.11.0+cu130", "2.11.0+cpu", []),
        ("NCCL", "2.28.9", "2.27.5", [True]),
        ("NCCL", "2.28.9", None, []),
        ("Python", "3.11.2", "3.12.2", [True]),
        ("Python", "3.11.2", "3.11.9", []),
        ("rollout", "0.1.0", "0.2.0", [True]),
        ("triton", "3.6.0", "3.9.0", [False]),
    ],
)
def test_only_versions_that_break_things_fail(name, first, second, verdicts):
    places = {"node a": HEALTHY.versions | {name: first}, "node b": HEALTHY.versions | {name: second}}
    findings = list(checkup.compare(places))
    assert [finding.fails for finding in findings] == verdicts
    assert all("node a" in finding.problem and "node b" in finding.problem for finding in findings)

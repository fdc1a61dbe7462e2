"""Workers on a node whose torch has no bytecode."""

import json
import os
import py_compile

from rollout.cluster.placement import WorkerPlacement

from ..processes import PATH, run_fresh_python

SURVEY = "import json, rollout.cluster.nodes; print(json.dumps(rollout.cluster.nodes.node_info().bytecode_cache))"


def test_workers_cache_bytecode_only_where_torch_has_none(tmp_path):
    source = tmp_path / "site" / "torch" / "__init__.py"
    source.parent.mkdir(parents=True)
    source.write_text("")
    node = {
        "PYTHONPATH": os.pathsep.join([str(tmp_path / "site"), PATH]),
        "XDG_CACHE_HOME": str(tmp_path / "cache"),
        "PYTHONDONTWRITEBYTECODE": "1",
        "PYTHONPYCACHEPREFIX": "",
    }

    def survey(**variables):
        return json.loads(run_fresh_python("-c", SURVEY, **node | variables))

    site = WorkerPlacement(
        "cpu", "ab" * 28, bundle=None, host_bytes=0, threads=1, shares_gpu=False, alone=True, bytecode_cache=survey()
    )
    run_fresh_python("-c", "import torch", **node | site.ray_options()["runtime_env"]["env_vars"])
    assert list((tmp_path / "cache" / "rollout" / "bytecode").rglob("torch/__init__.*.pyc"))
    assert not (source.parent / "__pycache__").exists()

    assert survey(PYTHONPYCACHEPREFIX=str(tmp_path / "own")) is None
    assert survey(XDG_CACHE_HOME=str(source)) is None
    py_compile.compile(source)
    assert survey() is None

"""What a user gets from a wheel or a git URL. These tests download packages, so only `make test-slow` runs them."""

import re
import zipfile
from pathlib import Path

import pytest

from ..processes import ROOT
from .readme import assert_the_snippet_trains

pytestmark = pytest.mark.install
SOURCES = {path.relative_to(ROOT).as_posix(): path.read_bytes() for path in (ROOT / "rollout").rglob("*.py")}
PACKAGE = SOURCES | {"rollout/py.typed": b""}


def test_the_sdist_builds_a_wheel_that_holds_the_package_and_nothing_else(dist, wheel):
    assert len(list(dist.glob("*.tar.gz"))) == 1
    with zipfile.ZipFile(wheel) as archive:
        names = [name for name in archive.namelist() if not re.match(r"rollout_actor-[^/]+\.dist-info/", name)]
    assert sorted(names) == sorted(PACKAGE)


def test_the_installed_files_are_those_of_the_checkout(installed, tmp_path):
    package = Path(installed.run("python", "-c", "import rollout; print(*rollout.__path__)", cwd=tmp_path).strip())
    assert package.is_relative_to(installed.folder)
    files = [path for path in package.rglob("*") if path.is_file() and path.suffix != ".pyc"]
    assert {path.relative_to(package.parent).as_posix(): path.read_bytes() for path in files} == PACKAGE


IMPORT = """
import importlib.util, sys
for name in sys.argv[1:]:
    importlib.import_module(name)
absent = ["accelerate", "deepspeed", "fastapi", "llguidance", "peft", "pytest", "tests", "trl"]
print(*filter(importlib.util.find_spec, absent))
"""
ONLY_INSIDE_VERL = {
    f"rollout.integrations.verl.{name}" for name in ("plugin", "replica", "sampling", "server", "server_adapter")
}


def test_every_module_but_the_server_and_verl_s_plugin_imports_with_no_extras(installed, tmp_path):
    modules = [name.removesuffix(".py").removesuffix("/__init__").replace("/", ".") for name in SOURCES]
    modules = [name for name in modules if not name.startswith("rollout.server") and name not in ONLY_INSIDE_VERL]
    assert installed.run("python", "-c", IMPORT, *modules, cwd=tmp_path).split() == []


def test_the_readme_s_snippet_trains_the_engine(installed, tmp_path):
    assert_the_snippet_trains(installed, tmp_path)


def test_the_doctor_finds_no_failure(installed, tmp_path):
    output = installed.run("rollout", "doctor", cwd=tmp_path)
    assert re.search(r"OK +(gloo|nccl) among \d+ ranks", output) and "Failures: 0." in output, output

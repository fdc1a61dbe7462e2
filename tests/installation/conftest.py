"""Builds the package, and installs it where there is nothing else but its declared dependencies."""

import os
import shutil
import subprocess
import sys
import venv

import pytest

from ..processes import ROOT


def run(*command, cwd, **variables):
    """With no variable that leads to the checkout, or to a running Ray."""
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(("PYTHON", "RAY_", "GIT_"))}
    result = subprocess.run(command, cwd=cwd, env=inherited | variables, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


class Environment:
    """A virtual environment that starts without even pip."""

    def __init__(self, folder):
        self.folder = folder
        venv.create(folder, symlinks=True)

    def install(self, source, constraints=ROOT / "constraints.txt"):
        """Any earlier copy of the package goes first, and its dependencies stay."""
        pip = [sys.executable, "-m", "pip", "--python", self.folder / "bin" / "python"]
        run(*pip, "uninstall", "--yes", "rollout-actor", cwd=self.folder)
        # Most of torch and transformers is never imported, and compiling it all would take minutes.
        run(*pip, "install", "--no-compile", "--constraint", constraints, source, cwd=self.folder)

    def run(self, program, *arguments, cwd, **variables):
        return run(self.folder / "bin" / program, *arguments, cwd=cwd, HF_HUB_OFFLINE="1", **variables)


@pytest.fixture(scope="session")
def dist(tmp_path_factory):
    """A folder with the sdist, and the wheel that is built from it."""
    folder = tmp_path_factory.mktemp("dist")
    run(sys.executable, "-m", "build", "--outdir", folder, ROOT, cwd=folder)
    return folder


@pytest.fixture(scope="session")
def wheel(dist):
    (path,) = dist.glob("*.whl")
    return path


@pytest.fixture(scope="session")
def git_url(tmp_path_factory):
    """Of a new repository with the working tree as its commit: the checkout's own URL would give its HEAD."""
    folder = tmp_path_factory.mktemp("repository")
    git = ["git", "--git-dir", folder, "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for command in (
        ["init", "--bare"],
        ["--work-tree", ROOT, "add", "--all"],
        ["--work-tree", ROOT, "commit", "--message", "The working tree"],
    ):
        run(*git, *command, cwd=ROOT, GIT_CONFIG_GLOBAL=os.devnull)
    return f"git+{folder.as_uri()}"


@pytest.fixture(scope="session")
def environment(tmp_path_factory):
    folder = tmp_path_factory.mktemp("environment")
    yield Environment(folder)
    shutil.rmtree(folder)  # pytest would keep these gigabytes for three runs


@pytest.fixture(scope="session", params=["wheel", "git_url"])
def installed(request, environment):
    environment.install(request.getfixturevalue(request.param))
    return environment

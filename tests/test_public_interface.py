import difflib
import importlib
from pathlib import Path

from .processes import run_python
from .public_interface import describe_module, present_form, public_modules

PINNED = Path(__file__).with_name("public_interface.txt")


def test_the_public_names_and_signatures_are_the_pinned_ones():
    pinned, present = PINNED.read_text().splitlines(), present_form().splitlines()
    diff = "\n".join(difflib.unified_diff(pinned, present, "pinned", "present", lineterm=""))
    assert not diff, (
        f"The public interface has changed:\n{diff}\n"
        f"If that is meant, run: python -m tests.public_interface > tests/{PINNED.name}"
    )


ADAPTER = """
from typing import NamedTuple
import ray

__all__ = ["connect", "Reply", "Server"]

async def connect(address: "str | None", /, retries: int = 3, *, key=sorted, tags={"b", "a"}, end=object()) -> None: ...

def unlisted(): ...

class Reply(NamedTuple):
    text: str
    code: int = 0

class _Base:
    def inherited(self, *values): ...

@ray.remote
class Server(_Base):
    def __init__(self, model: str, **options): ...
    async def ask(self, prompt, n=1): ...
    def _private(self): ...
"""


def test_new_adapters_are_found_and_described(tmp_path, monkeypatch):
    files = {
        "__init__": "",
        "_private": "raise ImportError",
        "new": ADAPTER,
        "package/__init__": "from .inner import attach\n__all__ = ['attach']",
        "package/inner": "def attach(trainer): ...\ndef unlisted(): ...",
    }
    (tmp_path / "adapters" / "package").mkdir(parents=True)
    for name, text in files.items():
        (tmp_path / "adapters" / f"{name}.py").write_text(text)
    monkeypatch.syspath_prepend(tmp_path)
    module, package = public_modules(importlib.import_module("adapters"))
    assert describe_module(package) == ["module adapters.package", "    def attach(trainer)"]
    assert describe_module(module) == [
        "module adapters.new",
        "    class Reply(tuple)",
        "        field text",
        "        field code = 0",
        "    actor Server",
        "        def __init__(model, **options)",
        "        def ask(prompt, n=1)",
        "        def inherited(*values)",
        "    async def connect(address, /, retries=3, *, key=sorted, tags={'a', 'b'}, end=<object>)",
    ]


IMPORTED = """
import sys
before = set(sys.modules)
import rollout
print(*sorted(name for name in set(sys.modules) - before if name.partition(".")[0] not in sys.stdlib_module_names))
"""


def test_importing_loads_only_the_errors_and_the_standard_library():
    assert run_python("-c", IMPORTED).split() == ["rollout", "rollout.errors"]

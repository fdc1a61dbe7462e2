import difflib
from pathlib import Path

from .processes import run_fresh_python
from .public_interface import present_form

PINNED = Path(__file__).with_name("public_interface.txt")


def test_the_public_names_and_signatures_are_the_pinned_ones():
    pinned, present = PINNED.read_text().splitlines(), present_form().splitlines()
    diff = "\n".join(difflib.unified_diff(pinned, present, "pinned", "present", lineterm=""))
    assert not diff, (
        f"The public interface has changed:\n{diff}\n"
        f"If that is meant, run: python -m tests.public_interface > tests/{PINNED.name}"
    )


IMPORTED = """
import sys
before = set(sys.modules)
import rollout
print(*sorted(name for name in set(sys.modules) - before if name.partition(".")[0] not in sys.stdlib_module_names))
"""


def test_importing_loads_only_the_errors_and_the_standard_library():
    assert run_fresh_python("-c", IMPORTED).split() == ["rollout", "rollout.errors"]

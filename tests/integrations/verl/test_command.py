"""What `rollout verl` passes to verl's entry point. An empty package stands in for verl, and no Ray is started."""

import pytest

from ...processes import run_fresh_python

OURS = "actor_rollout_ref.rollout.name=rollout trainer.logger=[console]"


@pytest.mark.parametrize(
    ("given", "passed"),
    [
        ("++trainer.logger=[file] --config-name mine", f"{OURS} ++trainer.logger=[file] --config-name mine"),
        ("--config-name=mine data.seed=0", f"--config-name=mine {OURS} data.seed=0"),
        ("--cfg job", f"--cfg job {OURS}"),
    ],
)
def test_the_command_s_overrides_come_directly_before_the_user_s(tmp_path, given, passed):
    """Hydra lets the last override of a key win, and refuses a flag between two overrides."""
    (package := tmp_path / "verl" / "trainer").mkdir(parents=True)
    (package.parent / "__init__.py").touch()
    (package / "main_ppo.py").write_text("import sys; print(*sys.argv[1:])")
    assert run_fresh_python("-m", "rollout", "verl", *given.split(), cwd=tmp_path).strip() == passed

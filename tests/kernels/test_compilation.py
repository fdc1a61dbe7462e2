import os
import re
import subprocess
import sys

import pytest

from ..processes import ROOT

HALF_PRECISION_ONLY = {
    "_sum_gradients",
    "_input_gradients",
    "_describe_chunks",
    "_replay",
    "_unwind",
    "_chunk_gradients",
}


@pytest.mark.parametrize(
    ("capability", "precision"),
    [
        (90, "bfloat16"),
        pytest.param(90, "float32", marks=pytest.mark.slow),
        pytest.param(80, "bfloat16", marks=pytest.mark.slow),
        pytest.param(89, "float16", marks=pytest.mark.slow),
        pytest.param(100, "bfloat16", marks=pytest.mark.slow),
        pytest.param(103, "bfloat16", marks=pytest.mark.slow),
        pytest.param(120, "bfloat16", marks=pytest.mark.slow),
    ],
)
def test_every_kernel_compiles_and_fits_in_shared_memory(capability, precision):
    pytest.importorskip("triton")
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "tests.kernels.compile_for_gpu", str(capability), precision]
    result = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    source = "".join(path.read_text() for path in (ROOT / "rollout/kernels").glob("*.py"))
    launched = set(re.findall(r"backend\.launch\(\s*(\w+)", source))
    launched -= HALF_PRECISION_ONLY if precision == "float32" else set()
    launched -= {"_quantise", "_quantise_both"} if capability == 80 else set()
    assert {line.split()[0] for line in result.stdout.splitlines()} == launched

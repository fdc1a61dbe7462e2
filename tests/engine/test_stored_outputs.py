"""What users stored with a release opens in every later one."""

import dataclasses
import pickle
from pathlib import Path

from rollout import Engine, to_tensors

from ..models import assert_matches_oracle, assert_routes_match, tokens_of

RESUMED_BY_ITS_RELEASE = """
110 220 57 287 150 57 140 70 220 312 312 125 192 246 14 41 250 75 4 125 199 243 4 154
258 129 17 129 110 129 292 292 282 113 304 109 151 282 277 51 205 282 257 108 96 298 75 22
70 150 244 257 257 143 102 312 290 23 287 176 287 176 228 312 242 92 236 257 88 251 287 102
"""


def test_an_output_in_format_1_loads_and_resumes(checkpoint):
    """Of its three samples, one had ended, one was cut and one had not begun."""
    model, folder = checkpoint("qwen3_moe")
    stored = pickle.loads(Path(__file__).with_name("request_output_v1.pickle").read_bytes())
    assert to_tensors(stored)["completion_mask"].sum(dim=1).tolist() == [24, 7, 0]
    assert stored.params == dataclasses.replace(stored.params, allowed_token_ids=None, structured_outputs=None)
    with Engine(folder, device="cpu") as engine:
        resumed = engine.resume(stored).result()
    assert tokens_of([resumed]) == [
        [list(map(int, row.split())) for row in RESUMED_BY_ITS_RELEASE.strip().splitlines()]
    ]
    assert [(len(sample.top_logprobs), len(sample.kept_ids)) for sample in resumed.outputs] == [(24, 24)] * 3
    assert_matches_oracle(model, [resumed])
    assert_routes_match(model, [resumed])

"""Serves a pool over HTTP, with a grammar, through a sleep and an update. Prints each answer as a line of JSON.

It is run in the clean environment, so it imports nothing of the tests.
"""

import json
import sys
from urllib.request import Request, urlopen

from transformers import AutoModelForCausalLM

import rollout
from rollout.server import serve

first, second = sys.argv[1:]


def complete(url):
    body = {"prompt": [5, 6, 7], "logprobs": 0, "return_token_ids": True, "seed": 0}
    constrained = body | {"structured_outputs": {"regex": "[0-9]{4}"}}
    for own in (body, constrained):
        request = Request(f"{url}/v1/completions", json.dumps(own).encode(), {"Content-Type": "application/json"})
        with urlopen(request, timeout=60) as answer:
            print(json.dumps(json.load(answer)["choices"][0]))


with rollout.RolloutPool(first, devices=["cpu"], max_model_len=64) as pool, serve(pool) as server:
    complete(server.url)
    pool.sleep(keep_weights=False)
    pool.update_weights(AutoModelForCausalLM.from_pretrained(second))
    pool.wake_up()
    complete(server.url)
    with urlopen(f"{server.url}/metrics", timeout=60) as metrics:
        assert b"rollout_weight_version" in metrics.read()
